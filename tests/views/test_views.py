"""Selections, folds and mixes, through every way of reading a split."""

import pickle
import shutil
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import shardkit
from shardkit import UsageError, mix
from tests.support import inline
from tests.support.sources import flip_bit, jpeg, write_tree
from tests.views.conftest import names, pack_rows

VIEWS = {
    "stored": lambda pets, farm, tags: pets,
    "selected twice": lambda pets, farm, tags: pets.select(range(5, 50)).select(share=0.5),
    "renumbered": lambda pets, farm, tags: pets.select(classes=["owl", "dog"], renumber=True),
    "mixed": lambda pets, farm, tags: mix({"a": farm, "b": pets}).fold(1, of=3)[0],
    "multi-label": lambda pets, farm, tags: mix([farm, tags.select([0, 2, 3]), pets]),
    "multi-label, renumbered": lambda pets, farm, tags: tags.select(
        classes=["sun", "dog"], renumber=True
    ),
    "updated": lambda pets, farm, tags: (
        mix([farm, pets])
        .updated({"key": ["p3.jpg", "f2.jpg"], "label": ["ant", None], "new": [None, 0.5]})
        .select(range(1, 72))
    ),
    "empty": lambda pets, farm, tags: pets.select([]),
}


@pytest.fixture(params=VIEWS)
def view(request, pets, farm, tags):
    return VIEWS[request.param](pets, farm, tags)


def keys(split):
    return [record.key for record in split]


def test_every_reader_of_a_view_agrees_with_its_table(view):
    records = list(view)
    assert list(pickle.loads(pickle.dumps(view))) == records
    assert [view[n] for n in range(len(view))] == records
    assert [view.get(record.key) for record in records] == records
    assert "f99.jpg" not in view
    for row, record in zip(view.table().to_pylist(), records, strict=True):
        assert [row.pop(name) for name in ("key", "label", "width", "height")] == [
            record.key, record.label, record.width, record.height
        ]  # fmt: skip
        del row["group"]
        assert {name: value for name, value in row.items() if value is not None} == record.meta

    by_key, seen = {record.key: record for record in records}, []
    for rank in range(2):
        for batch in view.loader(4, rank=rank, world_size=2, remainder="pad", memory="20KB"):
            for row in np.flatnonzero(batch.valid):
                record = by_key[batch.keys[row]]
                assert (batch.images[row], batch.meta[row]) == (record.image, record.meta)
                assert batch.labels[row] == (-1 if record.label is None else record.label)
                if batch.multi_hot is not None:
                    assert np.flatnonzero(batch.multi_hot[row]).tolist() == record.labels
                seen.append(record.key)
    assert sorted(seen) == sorted(by_key)


def test_a_state_fits_only_its_own_view(pets, farm, tags):
    def loaders():
        views = [make(pets, farm, tags) for make in VIEWS.values()]
        views += [pets.select([1]), pets.select([2]), mix([pets, farm]), mix([farm, pets])]
        views += [mix([pets, farm], [1, 2]), mix([pets, farm], [2, 1])]
        views += [pets.updated({"key": ["p1.jpg"], "age": [age]}) for age in (5, 6)]
        weights = "balanced", np.arange(60)
        return [view.loader(2) for view in views] + [pets.loader(2, weights=w) for w in weights]

    states = [loader.state_dict() for loader in loaders()]
    for number, loader in enumerate(loaders()):
        loader.load_state_dict(states[number])
        for other in states[:number]:
            with pytest.raises(UsageError, match="This loader state is of"):
                loader.load_state_dict(other)


def test_all_ways_to_choose_give_the_records_in_stored_order(pets):
    old = [record for record in pets if record.meta["age"] >= 40]
    mask = pc.greater_equal(pets.table()["age"], 40)
    positions = np.flatnonzero(mask.to_numpy())
    for which in (
        mask,
        mask.to_numpy(),
        mask.to_pylist(),
        [*positions[::-1], positions[0] - 60],
        {record.key for record in old},
        pa.array(keys(old)),
        (pc.field("age") >= 40) & (pc.field("width") > 0),
    ):
        assert list(pets.select(which)) == old
    assert len(pets.select(pc.field("city") != "town 3")) == 9  # null is not chosen


def test_choosing_reads_no_shard(pets_path, dest):
    for shard in shutil.copytree(pets_path, dest).glob("*.tfrecord"):
        shard.unlink()
    train = shardkit.open_dataset(dest)["train"]
    view = train.select(["p1.jpg", "p6.jpg", "p7.jpg"], classes="dog").fold(0, of=2)[0]
    assert view.updated({"key": view.table()["key"], "age": [7]}).table()["age"][0].as_py() == 7


@pytest.mark.parametrize(
    ("which", "options", "message"),
    [
        ([True], {}, "1 value, for 60 records"),
        ([3, 60], {}, "none at 60"),
        ([0, 1] * 30, {}, "could be a mask or positions"),
        ([0.5], {}, "type double"),
        ("p1.jpg", {}, "select takes a mask"),
        (["p1.jpg", "p65.jpg"], {}, "p65.jpg"),
        (pc.field("size") > 1, {}, "Its columns are key, label"),
        (pc.field("label") == "cat", {}, "pass classes="),
        (None, {"classes": ["cats"]}, "Did you mean 'cat'"),
        (None, {"share": 10}, "share must be"),
        (None, {}, "select needs"),
    ],
)
def test_a_bad_choice_is_named(pets, which, options, message):
    with pytest.raises(UsageError, match=message):
        pets.select(which, **options)


def test_renumbering_keeps_each_records_classes(pets, tags):
    view = pets.select(classes=["owl", "dog"], renumber=True)
    assert view.classes == ["owl", "dog"]
    assert names(view) == {key: its for key, its in names(pets).items() if its != ["cat"]}
    assert pets.select(pc.field("label") > 0, renumber=True).classes == ["dog", "owl"]
    view = tags.select(classes=["sea", "dog"], renumber=True)
    assert names(view) == {k: its[:-1] for k, its in names(tags).items() if "dog" in its}


def test_a_share_is_of_every_class_and_part_of_larger_shares(pets):
    half = pets.select(share=0.5)
    assert Counter(record.label for record in half) == {0: 18, 1: 9, 2: 3}
    assert set(keys(pets.select(share=0.2))) < set(keys(half))
    assert keys(pets.select(share=0.5, seed=1)) != keys(half)


def test_folds_are_stratified_and_keep_groups_whole(pets, farm, tags):
    for split, of, each in ((pets, 3, {0: 12, 1: 6, 2: 2}), (farm, 2, {0: 3, 1: 3})):
        folds = [split.fold(number, of=of) for number in range(of)]
        assert sorted(key for _, held in folds for key in keys(held)) == sorted(keys(split))
        for rest, held in folds:
            assert sorted(keys(rest) + keys(held)) == sorted(keys(split))
            assert Counter(record.label for record in held) == each
            groups = [set(v.table()["group"].drop_null().to_pylist()) for v in (rest, held)]
            assert groups[0].isdisjoint(groups[1])
    assert [len(pets.fold(number, of=7)[1]) for number in range(7)].count(9) == 4
    assert len(set(map(tuple, names(tags.fold(0, of=3)[1]).values()))) == 4
    with pytest.raises(UsageError, match="4 groups cannot fill 5 folds"):
        farm.fold(0, of=5)
    with pytest.raises(UsageError, match="from 0 to 4, not 5"):
        pets.fold(5, of=5)


def test_a_mix_joins_classes_by_name(pets, farm, tags):
    assert mix([pets, farm]).classes == ["cat", "dog", "owl", "ant"]
    assert names(mix([pets, farm])) == names(pets) | names(farm)
    assert names(mix([farm, tags, pets])) == names(pets) | names(farm) | names(tags)


def test_a_mix_refuses_what_is_unclear(pets, farm):
    with pytest.raises(UsageError, match="age is int in source 1 and string in source 2"):
        mix([pets, farm.updated({"key": ["f1.jpg"], "age": ["old"]})])
    with pytest.raises(UsageError, match=r"2 sources of this mix have the key p1\.jpg"):
        mix([pets, pets]).get("p1.jpg")
    for weights, message in (([1], "for 2 splits"), ([1, -1], r"\[1\] is -1"), ([0, 0], "above 0")):
        with pytest.raises(UsageError, match=message):
            mix([pets, farm], weights)
    with pytest.raises(UsageError, match="has weights already"):
        mix([pets, farm], [1, 1]).loader(2, weights="balanced")
    with pytest.raises(UsageError, match="mix takes a list of splits"):
        mix(pets)


def test_the_weights_of_a_mix_hold_under_other_views(pets, farm, tags):
    def sources(view, size):
        return [Counter(key[0] for key in batch.keys) for batch in view.loader(size)]

    even = mix([pets, farm], weights=[0.5, 0.5])
    assert sources(even, 8) == [{"p": 4, "f": 4}] * 9
    assert sources(even.select(range(6, 66)), 10) == [{"p": 5, "f": 5}] * 6
    assert sources(mix([even, tags], [2, 1]), 84) == [{"p": 28, "f": 28, "t": 28}]


def test_balanced_draws_each_class_alike_and_crops_repeats_differently(pets):
    batches = list(pets.loader(6, weights="balanced", image_size=8, crop="random"))
    assert Counter(np.concatenate([batch.labels for batch in batches])) == {0: 20, 1: 20, 2: 20}
    drawn = [(k, *box) for b in batches for k, box in zip(b.keys, b.crop_boxes, strict=True)]
    assert len({key for key, *_ in drawn}) == 20 + 18 + 6
    assert len(set(drawn)) > 57


def test_damage_in_a_mix_is_reported_at_its_record(pets, tags_path, dest):
    flip_bit(shutil.copytree(tags_path, dest) / "train-00000.tfrecord", 200)
    tags = shardkit.open_dataset(dest)["train"]
    view = mix([pets, tags])
    (batch,) = view.loader(72, shuffle=False, on_damage="skip")
    assert np.flatnonzero(~batch.valid).tolist() == [60]
    with pytest.raises(shardkit.DamagedDataset, match=tags.table()["key"][0].as_py()):
        list(view)


def test_a_sparse_view_fetches_little_more_than_its_records(source, dest):
    write_tree(source, {f"{n}.jpg": jpeg(0) for n in range(2400)})
    inline.pack(source, dest, labels="none", check="header")
    loader = shardkit.open_dataset(dest)["train"].select(range(0, 2400, 4)).loader(600)
    (batch,) = loader
    assert loader.stats.bytes < 3 * sum(map(len, batch.images))


def test_torch_reads_a_weighted_view(pets, farm):
    pytest.importorskip("torch")
    view = mix([pets.select(share=0.5), farm], weights=[1, 1])
    expected = [batch.labels.tolist() for batch in view.loader(6)]
    assert [labels.tolist() for _, labels in view.dataloader(6, image_size=8)] == expected
    assert [batch.labels.tolist() for batch in view.to_torch(6)] == expected


def test_a_datasets_table_has_every_split(pets_path):
    table = shardkit.open_dataset(pets_path).table(["age"])
    rows = sorted(zip(table["age"].to_pylist(), table["split"].to_pylist(), strict=True))
    assert rows == [(age, "train" if age < 60 else "val") for age in range(70)]


def test_an_append_may_lack_the_meta_columns_of_earlier_commits(tmp_path, dest):
    pack_rows(tmp_path, [{"path": "a.jpg", "age": 1, "city": "Rome"}])
    pack_rows(tmp_path, [{"path": "b.jpg", "age": 2}], "later", append=True)
    path = pack_rows(tmp_path, [{"path": "c.jpg"}], "last", append=True)
    train = shardkit.open_dataset(path)["train"]
    expected = {"age": [1, 2, None], "city": ["Rome", None, None]}
    assert train.table(["age", "city"]).to_pydict() == expected
    inline.pack(path, dest)
    assert {r.key: r for r in shardkit.open_dataset(dest)["train"]} == {r.key: r for r in train}


def test_a_set_gives_every_process_the_same_labels(pets, farm, dest):
    letters = list("abcdefgh")
    view = pets.updated({"key": [f"p{n}.jpg" for n in range(8)], "label": letters})
    assert view.select(classes=set(letters), renumber=True).classes == letters
    inline.pack(view, dest, keep_classes=set(letters), renumber=True)
    assert shardkit.open_dataset(dest).classes == letters
    with pytest.raises(UsageError, match="takes a list of splits"):
        mix({pets, farm})


def test_a_mask_or_weights_from_a_sorted_data_frame_are_refused(pets):
    frame = pets.table().to_pandas().sort_values("age")
    with pytest.raises(UsageError, match=r"sort_index\(\)"):
        pets.select(frame.age < 3)
    with pytest.raises(UsageError, match=r"sort_index\(\)"):
        pets.loader(4, weights=frame.age)
    for which in ((frame.age < 3).sort_index(), frame.key[:3], frame.index[:3]):
        assert set(names(pets.select(which))) == {"p0.jpg", "p1.jpg", "p2.jpg"}
