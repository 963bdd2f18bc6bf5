"""The tests of `dataloader`. test_torch_dataset.py runs each in a process without TensorFlow."""

import inspect
import json
import logging
import pickle
import random
import time
from contextlib import contextmanager
from itertools import islice
from logging.handlers import BufferingHandler

import numpy as np
import pytest
import torch

import shardkit
from shardkit.loading.pixels import decode_whole


def workers(count, context="fork", **more):
    return {"num_workers": count, "multiprocessing_context": context, **more} if count else {}


def keys(batches):
    return [batch["keys"] for batch in batches]


def noisy(image):
    return torch.tensor([image.width, random.random(), np.random.rand(), torch.rand(()).item()])


@contextmanager
def warnings():
    handler, logger = BufferingHandler(1000), logging.getLogger("shardkit")
    logger.addHandler(handler)
    try:
        yield lambda: [record.getMessage() for record in handler.buffer]
    finally:
        logger.removeHandler(handler)


def passes_are_the_loaders_epochs_with_any_workers(train):
    pixels = {"image_size": (8, 6), "crop": "random", "flip": True}
    for more in (workers(0), workers(2), workers(3, persistent_workers=True)):
        batches = train.dataloader(10, **pixels, **more)
        assert isinstance(batches, torch.utils.data.DataLoader)
        assert (len(batches), len(batches.dataset), batches.batch_size) == (10, 103, 10)
        for epoch in range(2):
            assert batches.epoch == epoch
            plain = train.loader(10, epoch=epoch, **pixels)
            for (images, labels), batch in zip(batches, plain, strict=True):
                assert images.is_contiguous() and labels.dtype == torch.int64
                assert np.array_equal(images.permute(0, 2, 3, 1), batch.images)
                assert labels.tolist() == batch.labels.tolist()
        assert batches.stats.steps == 20


def a_state_from_any_step_resumes_with_other_workers_and_the_same_draws(train):
    def run(batches):
        for _ in range(batches.epoch, 2):
            for images, _ in batches:
                yield images.tolist(), json.dumps(batches.state_dict())
            yield None, json.dumps(batches.state_dict())

    whole = list(run(train.dataloader(34, transform=noisy, **workers(3))))
    draws = [draw for images, _ in whole if images for row in images for draw in row[1:]]
    assert len(set(draws)) == 2 * 102 * 3
    for cut, (_, state) in enumerate(whole):
        resumed = train.dataloader(34, transform=noisy, **workers(1))
        resumed.load_state_dict(json.loads(state))
        assert len(resumed) == 3
        assert [i for i, _ in run(resumed) if i] == [i for i, _ in whole[cut + 1 :] if i]


def a_script_that_sets_epochs_itself_replays_nothing(train):
    batches = train.dataloader(50, as_dict=True)
    states = [batches.state_dict() for _ in batches]
    for state, left in zip(states, (1, 0), strict=True):
        batches.load_state_dict(state)
        batches.sampler.set_epoch(0)
        assert len(list(batches)) == left
        batches.set_epoch(7)
        assert keys(batches) == [batch.keys for batch in train.loader(50, epoch=7)]


def a_pass_left_early_begins_again_and_more_than_a_peek_is_warned_of(train):
    batches = pickle.loads(pickle.dumps(train.dataloader(10, as_dict=True)))
    with warnings() as said:
        peek = keys(islice(batches, 1))
        some = keys(islice(batches, 5))
        assert (some[:1], said()) == (peek, [])
        assert keys(batches)[:5] == some
        assert "begins epoch 0 again" in said()[0]


def a_peek_during_a_pass_moves_nothing(train):
    batches = train.dataloader(20, as_dict=True)
    for epoch in range(2):
        plain = train.loader(20, epoch=epoch)
        for batch, expected in zip(batches, plain, strict=True):
            next(iter(batches))
            assert batch["keys"] == expected.keys
            assert batches.state_dict()["history"] == plain.state_dict()["history"]
    shared = train.dataloader(20, image_size=4, **workers(1, persistent_workers=True))
    with pytest.raises(shardkit.UsageError, match="make a second dataloader"):
        for _ in shared:
            next(iter(shared))


def an_evaluation_counts_no_padding_and_no_stand_in(train):
    def failing_decode(jpeg):
        if jpeg == train[0].image:
            raise ValueError("damaged")
        return decode_whole(jpeg)

    options = {"transform": lambda image: 0, "on_damage": "skip"}
    evaluation = train.dataloader(10, shuffle=False, **options)
    inspect.getmembers(evaluation)  # as a debugger does
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("shardkit.loading.decoding.decode_whole", failing_decode)
        sound = [record.label for record in train if record.image != train[0].image]
        assert [label for _, labels in evaluation for label in labels.tolist()] == sound
        assert {len(labels) for _, labels in train.dataloader(10, **options)} == {10}
    place = {"rank": 0, "world_size": 2, "shuffle": False}
    collate = torch.utils.data.default_collate
    *_, (images, labels) = train.dataloader(17, image_size=4, collate_fn=collate, **place)
    assert (images.shape, labels.shape) == ((0, 3, 4, 4), (0,))


def arguments_that_would_mislead_are_named(train):
    with pytest.raises(shardkit.UsageError, match="Leave out sampler"):
        train.dataloader(4, sampler=range(5))
    with warnings() as said:
        train.dataloader(4, sampler=None, generator=torch.Generator())
        assert "Pass seed" in said()[0]


def to_torch_can_be_rolled_back_to_the_end_of_the_epoch_before(train):
    dataset = train.to_torch(20)
    end = list(dataset)[-1]
    dataset.set_epoch(1)
    dataset.load_state_dict(dataset.state_dict(after=next(iter(dataset))))
    dataset.load_state_dict(dataset.state_dict(after=end))
    dataset.set_epoch(1)
    assert len(dataset) == 5


def without_shuffling_every_record_comes_once(train):
    sizes, given = [], []
    for rank in range(2):
        place = {"rank": rank, "world_size": 2, "shuffle": False}
        for (widths, heights), labels in train.dataloader(17, transform=lambda i: i.size, **place):
            sizes.append(len(labels))
            given += zip(widths.tolist(), heights.tolist(), labels.tolist(), strict=True)
    assert sizes == [17, 17, 17, 0, 17, 17, 17, 1]
    assert sorted(given) == sorted((r.width, r.height, r.label) for r in train)
    *_, last = train.dataloader(50, shuffle=False, as_dict=True, image_size=4)
    assert last.keys() == {"keys", "images", "labels", "meta", "valid", "crop_boxes", "flipped"}
    assert last["valid"].tolist() == [True] * 3 + [False] * 47
    assert len(train.dataloader(50, shuffle=False, drop_last=True)) == 2


def collate_fn_gets_samples_as_from_image_folder(train):
    def collate(samples):
        return [(tuple(image.shape), label) for image, label in samples]

    for options in ({"image_size": 5}, {"transform": lambda _: np.zeros((3, 5, 5))}):
        first = next(iter(train.dataloader(4, shuffle=False, collate_fn=collate, **options)))
        assert first == [((3, 5, 5), train[n].label) for n in range(4)]


def a_workers_exception_names_the_record(train):
    batches = train.dataloader(4, shuffle=False, transform=lambda _: 1 / 0, **workers(1))
    with pytest.raises(shardkit.ShardkitError, match=f"failed on the record {train[0].key}"):
        list(batches)


def spawned_workers_give_the_same_batches(train):
    spawned, forked = (
        train.dataloader(50, transform=noisy, **workers(1, context))
        for context in ("spawn", "fork")
    )
    assert [images.tolist() for images, _ in spawned] == [images.tolist() for images, _ in forked]


def to_torch_warns_of_a_repeated_epoch_and_seeds_its_workers(train):
    dataset = train.to_torch(50, transform=noisy)
    with warnings() as said:
        list(dataset)
        dataset.set_epoch(0)
        list(dataset)
        assert said() == []
        list(dataset)
        assert "repeats epoch 0" in said()[0]
    given = [
        batch.images.tolist() for batch in torch.utils.data.DataLoader(dataset, None, **workers(1))
    ]
    assert given == [i.tolist() for i, _ in train.dataloader(50, transform=noisy, **workers(1))]


def exit_codes_of_workers_left_in_an_outage(train):
    """torch kills a worker that keeps it waiting for five seconds."""
    passing = iter(torch.utils.data.DataLoader(train.to_torch(2), None, **workers(2)))
    started = list(passing._workers)
    time.sleep(0.5)
    del passing
    return [process.exitcode for process in started]


def run(name, path, **variables):
    with pytest.MonkeyPatch.context() as patch:
        for variable, value in variables.items():
            patch.setenv(variable, value)
        return globals()[name](shardkit.open_dataset(path, anonymous=True)["train"])
