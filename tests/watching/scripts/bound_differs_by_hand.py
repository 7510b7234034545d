import torch
from common import Net, Patients, run_epoch
from opacus.data_loader import DPDataLoader
from opacus.grad_sample import GradSampleModuleFastGradientClipping
from opacus.optimizers import DPOptimizerFastGradientClipping
from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping
from torch import nn


def build(bound):
    model = GradSampleModuleFastGradientClipping(Net())  # cause: DP711
    optimizer = DPOptimizerFastGradientClipping(
        torch.optim.SGD(model.parameters(), lr=0.1),
        noise_multiplier=1.0,
        max_grad_norm=bound,
        expected_batch_size=24,
    )
    return model, optimizer, DPLossFastGradientClipping(model, optimizer, nn.CrossEntropyLoss())


model, optimizer, criterion = build(bound=0.1)
run_epoch(model, optimizer, DPDataLoader(Patients(), sample_rate=0.25), criterion)
