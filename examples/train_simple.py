"""Train a small network in one process, and score it on the split `val`. See docs/tutorial.md.

python examples/train_simple.py shards model.pt
"""

import sys

import torch
from torch import nn

import shardkit

dataset, model_file = sys.argv[1:]
data = shardkit.open_dataset(dataset)
pixels = {"image_size": 48, "mean": 0.5, "std": 0.25}
train = data["train"].dataloader(64, crop="random", crop_area=0.8, flip=True, **pixels)
val = data["val"].dataloader(64, shuffle=False, **pixels)

torch.set_num_threads(1)  # a network this small is slower with more
torch.manual_seed(0)
model = nn.Sequential()
for inputs, outputs in (3, 16), (16, 32), (32, 64):
    model.extend([nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU()])
model.extend([nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(64, len(data.classes))])
optimizer = torch.optim.Adam(model.parameters(), lr=0.005)

for epoch in range(5):
    model.train()
    for images, labels in train:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    model.eval()
    with torch.no_grad():
        right = sum((model(images).argmax(1) == labels).sum().item() for images, labels in val)
    print(f"epoch {epoch}: {right} of {len(data['val'])} right")

torch.save(model.state_dict(), model_file)
