import pytest
import torch


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "training":
            item.add_marker(
                pytest.mark.filterwarnings("ignore:noise_multiplier=0", "ignore:seed="), append=False
            )
