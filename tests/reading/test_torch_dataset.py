import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from itertools import chain

import numpy as np
import pytest

import shardkit
from tests.reading.apart import call
from tests.reading.pictures import FILES, centre, distance


@pytest.fixture(scope="module")
def pool():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield pool


@pytest.fixture
def in_torch(pool):
    """Call a function of in_torch.py in a process of its own."""
    return lambda *args, **options: pool.submit(call, "in_torch", *args, **options).result()


def every_key(train):
    return sorted(record.key for record in train)


@pytest.mark.parametrize(("workers", "size"), [(0, 4), (1, 4), (3, 4), (4, 20)])
def test_workers_give_equal_steps_and_every_record_once(in_torch, uneven, train, workers, size):
    seen = []
    for rank in range(2):
        options = {"batch_size": size, "rank": rank, "world_size": 2}
        length, batches, _ = in_torch("run", uneven, workers=workers, **options)
        assert length == len(batches) == -(-103 // (2 * size))
        seen += chain(*batches)
    assert sorted(seen) == every_key(train)


@pytest.mark.parametrize(("workers", "steps"), [(0, 4), (3, 4), (3, 5), (3, 10)])
def test_resuming_continues_the_same_stream(in_torch, uneven, workers, steps):
    options = {"workers": workers, "batch_size": 10}
    _, whole, _ = in_torch("run", uneven, **options)
    _, _, state = in_torch("run", uneven, steps=steps, **options)
    assert in_torch("run", uneven, state=state, **options)[:2] == (11 - steps, whole[steps:])


def test_other_workers_and_then_the_plain_loader_finish_the_epoch(in_torch, uneven, train):
    _, first, state = in_torch("run", uneven, workers=3, steps=4, batch_size=7)
    _, second, state = in_torch("run", uneven, workers=2, steps=3, batch_size=7, state=state)
    loader = train.loader(1)
    loader.load_state_dict(state)
    assert sorted(chain(*first, *second, *(b.keys for b in loader))) == every_key(train)


@pytest.mark.parametrize(("context", "copied"), [("fork", False), ("fork", True), ("spawn", False)])
def test_persistent_workers_follow_set_epoch_and_a_loaded_state(
    in_torch, uneven, train, context, copied
):
    first, second, rest = in_torch("persistent_epochs", uneven, context, copied)
    assert first != second
    assert sorted(chain(*first)) == sorted(chain(*second)) == every_key(train)
    assert rest == first[3:]


def test_a_data_loader_that_batches_again_is_told_what_to_pass(in_torch, uneven):
    with pytest.raises(shardkit.UsageError, match="batch_size=None"):
        in_torch("batched_twice", uneven)


def test_a_state_that_workers_ran_ahead_of_is_not_guessed(in_torch, uneven):
    with pytest.raises(shardkit.UsageError, match="after=batch"):
        in_torch("state_without_a_batch", uneven)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_batches_are_tensors_with_channels_first(in_torch, pictures, device):
    if device == "cuda" and not in_torch("has_cuda"):
        pytest.skip("needs a CUDA GPU")
    keys, images, labels, valid = in_torch(
        "first_batch", pictures, image_size=(24, 32), device=device
    )
    assert (images.shape, images.dtype, valid.all()) == ((5, 3, 24, 32), np.uint8, True)
    assert labels.tolist() == ["ab".index(key[0]) for key in keys]
    for key, image in zip(keys, images, strict=True):
        assert distance(image.transpose(1, 2, 0), centre(key, 24, 32)) < 3


def test_a_gpu_that_is_not_there_is_refused_at_once(in_torch, pictures):
    with pytest.raises(shardkit.UsageError, match="no GPU cuda:99"):
        in_torch("first_batch", pictures, image_size=8, device="cuda:99")


@pytest.mark.parametrize("refused", [None, "a/tall.jpg"])
@pytest.mark.parametrize(
    "options",
    [
        {"crop": "random", "crop_area": 0.3},
        {"resize": 40, "interpolation": "bicubic", "channels_first": True, "std": 1 / 255},
    ],
)
def test_the_gpu_paths_crops_and_flips_are_those_of_the_cpu(in_torch, pictures, refused, options):
    train, flips = shardkit.open_dataset(pictures)["train"], set()
    for epoch in range(2):
        given = {"image_size": (24, 32), "flip": True, "epoch": epoch, **options}
        (batch,) = train.loader(5, **given)
        images = in_torch("through_tensors", pictures, FILES.get(refused), **given)
        assert (images.shape, images.dtype) == (batch.images.shape, batch.images.dtype)
        assert max(map(distance, images, batch.images)) < 3
        flips |= set(batch.flipped)
    assert flips == {False, True}


def test_a_split_is_a_map_style_dataset(in_torch, uneven, train):
    assert {r.key: r for r in in_torch("map_style", uneven)} == {r.key: r for r in train}


def test_the_tfrecord_package_divides_a_shard_by_our_index(in_torch, uneven, train):
    expected = [(train[n].key, train[n].image, train[n].label) for n in range(18)]
    assert in_torch("with_tfrecord_package", uneven, "train-00000") == expected


@pytest.mark.parametrize(
    "guarantee",
    [
        "passes_are_the_loaders_epochs_with_any_workers",
        "a_state_from_any_step_resumes_with_other_workers_and_the_same_draws",
        "a_script_that_sets_epochs_itself_replays_nothing",
        "a_pass_left_early_begins_again_and_more_than_a_peek_is_warned_of",
        "a_peek_during_a_pass_moves_nothing",
        "an_evaluation_counts_no_padding_and_no_stand_in",
        "arguments_that_would_mislead_are_named",
        "to_torch_can_be_rolled_back_to_the_end_of_the_epoch_before",
        "without_shuffling_every_record_comes_once",
        "collate_fn_gets_samples_as_from_image_folder",
        "a_workers_exception_names_the_record",
        "spawned_workers_give_the_same_batches",
        "to_torch_warns_of_a_repeated_epoch_and_seeds_its_workers",
    ],
)
def test_dataloader(pool, uneven, guarantee):
    pool.submit(call, "in_dataloader", "run", guarantee, uneven).result()


def test_workers_that_an_outage_holds_up_end_when_the_loop_is_left(pool, uneven, gcs):
    gcs.make_bucket("bucket", folder=uneven)
    gcs.inject("503", lambda request: request.name != "manifest.json", times=10**6)
    arguments = "exit_codes_of_workers_left_in_an_outage", "gs://bucket"
    codes = pool.submit(call, "in_dataloader", "run", *arguments, **gcs.environment()).result()
    assert codes == [0, 0]
