"""PyTorch Geometric: a target for each graph, and a target for each node under ``train_mask``."""

import lightning as L
import numpy as np
import torch
from torch.nn import functional as F
from torch_geometric.data import Batch, Data
from torch_geometric.data.lightning import LightningDataset, LightningNodeData
from torch_geometric.nn import GCN, global_mean_pool
from torch_geometric.utils import to_undirected

from benchmarks.libraries.case import EPOCHS, QUIET, Case, noisy, table


def ring(nodes):
    return to_undirected(torch.stack([torch.arange(nodes), torch.arange(nodes).roll(1)]))


FEATURES = torch.tensor(table(rows=480)[0])
GRAPHS = FEATURES.split([3, 5, 7] * 32)
NODES = FEATURES[:144]
TRAIN_MASK = torch.arange(len(NODES)) % 3 > 0
NODE_TARGETS = torch.tensor(noisy((NODES + NODES.roll(1, 0) + NODES.roll(-1, 0))[:, 0].numpy() / 2))


class GraphRegressor(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.gnn = GCN(FEATURES.shape[1], hidden_channels=16, num_layers=2, out_channels=1, act="tanh")

    def forward(self, x, edge_index, batch):
        return global_mean_pool(self.gnn(x, edge_index), batch).squeeze(-1)

    def training_step(self, data, batch_idx):
        loss = F.mse_loss(self(data.x, data.edge_index, data.batch), data.y)
        self.log("train_loss", loss, batch_size=data.num_graphs)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.02)


class NodeRegressor(GraphRegressor):
    def forward(self, x, edge_index):
        return self.gnn(x, edge_index).squeeze(-1)

    def training_step(self, data, batch_idx):
        return F.mse_loss(self(data.x, data.edge_index)[data.train_mask], data.y[data.train_mask])


def fit_graphs(targets, callbacks):
    L.seed_everything(0)
    graphs = [Data(x, ring(len(x)), y=y) for x, y in zip(GRAPHS, torch.tensor(targets), strict=True)]
    model = GraphRegressor()
    trainer = L.Trainer(max_epochs=EPOCHS, callbacks=callbacks, **QUIET)
    trainer.fit(model, LightningDataset(graphs, batch_size=32))
    whole = Batch.from_data_list(graphs)
    with torch.no_grad():
        return model.eval()(whole.x, whole.edge_index, whole.batch).numpy()


def fit_nodes(targets, callbacks):
    L.seed_everything(0)
    y = NODE_TARGETS.masked_scatter(TRAIN_MASK, torch.tensor(targets))
    graph = Data(NODES, ring(len(NODES)), y=y, train_mask=TRAIN_MASK)
    model = NodeRegressor()
    trainer = L.Trainer(max_epochs=3 * EPOCHS, callbacks=callbacks, **QUIET)
    trainer.fit(model, LightningNodeData(graph, loader="full"))
    with torch.no_grad():
        return model.eval()(graph.x, graph.edge_index)[TRAIN_MASK].numpy()


CASES = [
    Case("graphs", noisy(np.array([[2 * float(x[:, 0].mean())] for x in GRAPHS])), fit_graphs),
    Case("nodes with `train_mask`", NODE_TARGETS[TRAIN_MASK].numpy(), fit_nodes),
]
