"""a model that is given a packed sequence"""

from opacus.layers import DPGRU
from torch.nn.utils.rnn import pack_padded_sequence


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = DPGRU(2, 3, batch_first=True)

    def forward(self, packed):
        return self.rnn(packed)[1][0]


model = Reader()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
model, optimizer, loader = make_private()


def loss_of(x, y):
    packed = pack_padded_sequence(x.view(-1, 3, 2), torch.full_like(y, 3), batch_first=True)
    return F.cross_entropy(model(packed), y)


train_on(loss_of, model, optimizer, loader)
