"""Modules that keep state outside their buffers, written as people write them for a plain loop."""

import copy

import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn


class TruncatedBPTT(nn.Module):
    mutable = "hidden"

    def __init__(self):
        super().__init__()
        self.lstm, self.hidden = nn.LSTMCell(4, 4), None

    def reset(self):
        self.hidden = None

    def forward(self, x):
        if self.hidden is not None:
            self.hidden = tuple(part.detach() for part in self.hidden)
        self.hidden = self.lstm(x, self.lstm(x, self.hidden))
        return (self.hidden[0] - x).square().mean()


class MoCo(nn.Module):
    mutable = ("key.*", "queue", "pointer")

    def __init__(self):
        super().__init__()
        self.query = nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4))
        self.key = copy.deepcopy(self.query).requires_grad_(False)
        self.queue, self.pointer = torch.randn(12, 4), 0

    def forward(self, x):
        with torch.no_grad():
            for query, key in zip(self.query.parameters(), self.key.parameters()):
                key.data = 0.5 * key.data + 0.5 * query.data
            keys = F.normalize(self.key(x.flip(1)).float())
        queries = F.normalize(self.query(x).float())
        logits = torch.cat([(queries * keys).sum(1, keepdim=True), queries @ self.queue.clone().T], 1)
        self.queue[self.pointer : self.pointer + len(x)] = keys
        self.pointer = (self.pointer + len(x)) % len(self.queue)
        return F.cross_entropy(logits, torch.zeros(len(x), dtype=torch.int64))


class VectorQuantizer(nn.Module):
    mutable = ("codebook", "usage")

    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(4, 4)
        self.codebook = nn.Parameter(torch.randn(3, 4), requires_grad=False)
        self.usage = nn.Parameter(torch.ones(3), requires_grad=False)

    def forward(self, x):
        z = self.encoder(x).float()
        chosen = (-(z.detach()[:, None] - self.codebook).square().sum(2)).softmax(1)
        codes = (chosen[:, :, None] * self.codebook).sum(1)
        self.usage.mul_(0.5).add_(chosen.sum(0), alpha=0.5)
        means = (chosen[:, :, None] * z.detach()[:, None]).sum(0) / self.usage[:, None]
        self.codebook.copy_(0.5 * self.codebook + 0.25 * means)
        return (z - codes).square().mean()


class Measured(nn.Module):
    mutable = ("error.*", "seen.*")

    def __init__(self):
        super().__init__()
        self.layer, self.error, self.seen = nn.Linear(4, 4), torchmetrics.MeanSquaredError(), torchmetrics.CatMetric()

    def forward(self, x):
        y = self.layer(x).float()
        self.error(y.detach(), x), self.seen.update(y.detach().sum())
        return (y - x).square().mean() / (self.error.compute() + self.seen.compute().abs().mean())


class FrozenStatistics(nn.Module):
    mutable = ("mean", "variance")

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.mean, self.variance = (nn.Parameter(torch.ones(4), requires_grad=False) for _ in range(2))

    def forward(self, x):
        y = F.batch_norm(self.layer(x).float(), self.mean, self.variance, training=True, momentum=0.5)
        return (y - x - self.mean.clone()).square().mean()


STATEFUL = [TruncatedBPTT, MoCo, VectorQuantizer, Measured, FrozenStatistics]


def call(model, x):
    return model(x)


def batches(count=4):
    return list(torch.randn(count, 4, 4, generator=torch.Generator().manual_seed(1)))
