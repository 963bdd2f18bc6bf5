"""Other libraries' transforms and loops, in one process."""

import io
import random

import albumentations
import lightning
import numpy as np
import pytest
import timm
import torch
from accelerate import skip_first_batches
from accelerate.data_loader import prepare_data_loader
from PIL import Image
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader
from torchvision import transforms as v1
from torchvision.transforms import v2

import shardkit
from tests.support import inline
from tests.support.manual import ROOT, blocks
from tests.support.sources import jpeg, write_tree

FORK = {"multiprocessing_context": "fork"}
ALBUMENTATIONS = albumentations.Compose(
    [albumentations.RandomResizedCrop((16, 16)), albumentations.RandomBrightnessContrast(p=1)]
)
V1 = v1.Compose([v1.RandomResizedCrop(16), v1.RandAugment(), v1.ToTensor()])


def with_albumentations(image):
    """Call the transform that the manual shows."""
    page = (ROOT / "docs/training.md").read_text(encoding="utf-8")
    (code,) = [code for _, code in blocks(page, "text") if "set_random_seed" in code]
    exec(code, names := {"pipeline": ALBUMENTATIONS, "random": random, "np": np})
    return names["transform"](image).transpose(2, 0, 1)


TRANSFORMS = {
    "v1": V1,
    "v2": v2.Compose([v2.ToImage(), v2.RandomResizedCrop(16), v2.RandAugment()]),
    "timm": timm.data.create_transform(16, is_training=True, auto_augment="rand-m9", re_prob=0.5),
    "albumentations": with_albumentations,
}


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    """Eight records of one picture."""
    root = tmp_path_factory.mktemp("twins")
    write_tree(root / "source", {f"a/{n}.jpg": jpeg(1, 64, 48) for n in range(8)})
    inline.pack(root / "source", root / "shards")
    return shardkit.open_dataset(root / "shards")["train"]


@pytest.mark.parametrize("name", TRANSFORMS)
def test_each_image_gets_its_own_draws_and_workers_repeat_them(twins, name):
    def epoch(size, workers, number):
        options = {"transform": TRANSFORMS[name], "epoch": number, "num_workers": workers}
        batches = twins.dataloader(size, as_dict=True, **options, **(FORK if workers else {}))
        return {k: i for b in batches for k, i in zip(b["keys"], b["images"], strict=True)}

    first, again, later, threaded = epoch(8, 1, 0), epoch(2, 2, 0), epoch(8, 1, 1), epoch(8, 0, 0)
    assert {image.shape for image in [*first.values(), *threaded.values()]} == {(3, 16, 16)}
    assert all(torch.equal(first[key], again[key]) for key in first)
    every = [*first.values(), *later.values(), *threaded.values()]
    assert len({image.numpy().tobytes() for image in every}) == 24


def test_two_crops_of_one_image(twins):
    (((one, other), labels),) = twins.dataloader(8, transform=lambda image: [V1(image), V1(image)])
    assert (one.shape, other.shape, labels.shape) == ((8, 3, 16, 16), (8, 3, 16, 16), (8,))
    assert not torch.equal(one, other)


@pytest.mark.parametrize(
    "interpolation", [v1.InterpolationMode.BILINEAR, v1.InterpolationMode.BICUBIC]
)
@pytest.mark.parametrize(("resize", "size"), [(235, 224), (32, 27), ((40, 50), (33, 20))])
def test_resize_gives_torchvisions_pixels(source, dest, interpolation, resize, size):
    shapes = [(500, 375), (333, 500), (97, 98), (1200, 301), (21, 17)]
    files = write_tree(source, {f"a/{n}.jpg": jpeg(n, *shape) for n, shape in enumerate(shapes)})
    inline.pack(source, dest)
    mean, std = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    steps = v1.Resize(resize, interpolation), v1.CenterCrop(size), v1.ToTensor()
    theirs = v1.Compose([*steps, v1.Normalize(mean, std)])
    options = {"resize": resize, "interpolation": interpolation, "mean": mean, "std": std}
    train = shardkit.open_dataset(dest)["train"]
    (batch,) = train.dataloader(5, image_size=size, as_dict=True, **options)
    for key, image in zip(batch["keys"], batch["images"], strict=True):
        expected = theirs(Image.open(io.BytesIO(files[key])))
        levels = (image - expected).abs() * 255 * torch.tensor(std).view(3, 1, 1)
        assert levels.mean() < 0.5
        assert levels.max() < 2.5  # only rounding differs; the pictures are noise


def labels(batches):
    return [batch[1].tolist() for batch in batches]


def test_skipping_batches_counts_from_the_epochs_start_even_after_a_load(train):
    batches = train.dataloader(4, image_size=8, epoch=3)
    passing = iter(batches)
    next(passing), next(passing)
    state, rest = batches.state_dict(), labels(passing)
    following = labels(batches)
    batches.load_state_dict(state)
    assert labels(skip_first_batches(batches, 2)) == rest
    assert labels(batches) == following


def test_to_torch_warns_when_accelerate_divides_it_again(train, caplog):
    loader = DataLoader(train.to_torch(4, rank=0, world_size=2), 1, collate_fn=list)
    list(prepare_data_loader(loader, num_processes=2, process_index=0))
    assert "most records are never seen" in caplog.text


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("cut", [0, 3, 5, "after the loop"])
def test_a_stateful_dataloader_resumes_anywhere(train, workers, cut):
    def made():
        dataset = train.to_torch(8)
        options = {"num_workers": workers, **(FORK if workers else {})}
        return dataset, StatefulDataLoader(dataset, batch_size=None, **options)

    dataset, loader = made()
    states, whole = {0: loader.state_dict()}, []
    for step, batch in enumerate(loader, 1):
        whole.append(batch.keys)
        states[step] = loader.state_dict()
    states["after the loop"] = loader.state_dict()
    dataset.set_epoch(1)
    whole += [batch.keys for batch in loader]

    dataset, loader = made()
    loader.load_state_dict(states[cut])
    resumed = []
    for epoch in range(cut == "after the loop", 2):
        dataset.set_epoch(epoch)
        resumed += [batch.keys for batch in loader]
    assert resumed == whole[5 if cut == "after the loop" else cut :]


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.trained, self.validated = [], []

    def training_step(self, batch):
        self.trained.append(batch[1].tolist())
        return self.weight * 1

    def validation_step(self, batch):
        self.validated += batch[1].tolist()

    def predict_step(self, batch):
        return batch[1].tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@pytest.mark.filterwarnings("ignore")
def test_lightning_limits_validates_and_predicts(train, tmp_path):
    model, stored = Recorder(), [record.label for record in train]
    held_out = train.dataloader(16, image_size=8, shuffle=False)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    trainer = lightning.Trainer(max_epochs=3, limit_train_batches=2, **quiet)
    trainer.fit(model, train.dataloader(4, image_size=8), held_out)
    firsts = [[b.labels.tolist() for b in train.loader(4, epoch=n)][:2] for n in range(3)]
    assert model.trained == [batch for epoch in firsts for batch in epoch]
    assert model.validated == stored[:32] + stored * 3  # a sanity check comes first
    assert [label for batch in trainer.predict(model, held_out) for label in batch] == stored
