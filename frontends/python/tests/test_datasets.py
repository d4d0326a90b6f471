import copy
import gzip
import io
import itertools
import pickle
import tarfile

import pytest
from support import COMMAND, noise, run

torch = pytest.importorskip("torch")
torchvision = pytest.importorskip("torchvision")

import flashweave.torch as fw  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture
def images(top, tmp_path):
    """The same tree on the local disk and in the cluster."""
    folders = ["cat", "cat/b", "cat/b-c", "cat/b/d", "cat-dog", "Zebra", "émeu"]
    for folder, name in itertools.product(folders, ["2.png", "10.PNG", "a.jpeg"]):
        (tmp_path / "images" / folder).mkdir(parents=True, exist_ok=True)
        image = torchvision.transforms.functional.to_pil_image(torch.rand(3, 20, 20))
        image.save(tmp_path / "images" / folder / name)
    (tmp_path / "images/cat/notes.txt").touch()
    (tmp_path / "images/loose.png").touch()
    (tmp_path / "images/linked").symlink_to("Zebra")
    run(COMMAND, "cp", "-r", tmp_path / "images", f"fw:{top}/images")
    return str(tmp_path / "images"), f"{top}/images"


def same_batches(ours, theirs, **options):
    loaders = (
        torch.utils.data.DataLoader(ours, 2, **options),
        torch.utils.data.DataLoader(theirs, 2),
    )
    return all(a[0].equal(b[0]) and a[1].equal(b[1]) for a, b in zip(*loaders, strict=True))


@pytest.mark.parametrize(("method", "workers"), [("fork", 8), ("spawn", 8)])
def test_image_folder_gives_what_torchvision_does_in_workers(images, method, workers):
    options = {"transform": torchvision.transforms.ToTensor(), "target_transform": float}
    theirs, ours = (
        torchvision.datasets.ImageFolder(images[0], **options),
        fw.ImageFolder(images[1], **options),
    )
    assert ours[0][0].equal(theirs[0][0])
    assert same_batches(ours, theirs, num_workers=workers, multiprocessing_context=method)
    assert ours[-1][0].equal(theirs[-1][0]), "the parent still works"


def test_image_folder_has_torchvisions_attributes_and_can_be_adapted(fs, images):
    local, root = images
    tensors = {"transform": torchvision.transforms.ToTensor()}
    fs.list_files(root).save(f"{root}.listing")
    cases = [
        ({}, {}),
        ({"is_valid_file": lambda path: path.endswith("g")}, {}),
        ({}, {"listing": f"{root}.listing"}),
    ]
    for options, own in cases:
        theirs = torchvision.datasets.ImageFolder(local, **tensors, **options)
        ours = fw.ImageFolder(f"fw:{root}/", **tensors, **options, **own)
        assert list(ours.imgs) == [(path.replace(local, root), it) for path, it in theirs.imgs]
        assert (ours.classes, ours.class_to_idx, ours.targets) == (
            theirs.classes,
            theirs.class_to_idx,
            theirs.targets,
        )
    ours.samples, theirs.samples = ours.samples[::3], theirs.samples[::3]
    assert same_batches(pickle.loads(pickle.dumps(ours)), theirs)

    ours.samples = fw.ImageFolder(f"{root}/cat").samples
    assert ours[0][0].equal(fw.ImageFolder(f"{root}/cat", **tensors)[0][0])

    class WithPaths(fw.ImageFolder):
        def __getitem__(self, index):
            return self.samples[index][0]

    assert next(iter(torch.utils.data.DataLoader(WithPaths(root)))) == [f"{root}/Zebra/10.PNG"]
    with pytest.raises(FileNotFoundError, match="class folder"):
        fw.ImageFolder(f"{root}/Zebra")
    fs.mkdir(f"{root}/none")
    with pytest.raises(FileNotFoundError, match="none.*allow_empty"):
        fw.ImageFolder(root)
    fs.write(f"{root}/none/bad.png", b"not an image")
    with pytest.raises(OSError, match="image file '.*bad.png"):
        list(fw.ImageFolder(root))


def tar(members, form=tarfile.PAX_FORMAT):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=form) as archive:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return file.getvalue()


def number_of(sample):
    if isinstance(sample, dict):
        assert sample["seg.png"] == noise(int(sample["cls"]), 700)
        return int(sample["cls"])
    sample = bytes(sample.tolist())
    assert sample[4:] == noise(number := int.from_bytes(sample[:4]), 96)
    return number


@pytest.fixture(params=["shards", "records"])
def make(request, fs, top):
    """Makes data sets of the numbers up to 120, in files of uneven sizes."""
    for name, span in enumerate(itertools.pairwise([0, 40, 47, 47, 90, 120])):
        numbers, long = range(*span), "deep/" * 30
        parts = [
            (f"{long}{n}.cls", b"%d" % n, f"{long}{n}.seg.png", noise(n, 700)) for n in numbers
        ]
        members = [("./._junk", b"")] + [it for a, b, c, d in parts for it in ((a, b), (c, d))]
        data = tar(members, tarfile.GNU_FORMAT if name % 2 else tarfile.PAX_FORMAT)
        fs.write(f"{top}/{name}.tar", gzip.compress(data) if name == 3 else data)
        fs.write(
            f"{top}/{name}.bin", b"head" + b"".join(n.to_bytes(4) + noise(n, 96) for n in numbers)
        )

    def make(shuffle=16, **options):
        if request.param == "shards":
            return fw.TarShards(
                f"{top}/{{0..4}}.tar", shuffle=shuffle, transform=number_of, **options
            )
        return fw.FixedRecords(
            f"{top}/*.bin",
            100,
            header_bytes=4,
            shuffle=bool(shuffle),
            transform=number_of,
            **options,
        )

    return make


def numbers(batches):
    return [number for batch in batches for number in batch.tolist()]


@pytest.mark.parametrize(("ranks", "workers"), [(1, 0), (2, 2), (3, 3)])
def test_ranks_and_workers_get_every_sample_once(make, ranks, workers):
    sets = [make(rank=rank, world_size=ranks) for rank in range(ranks)]
    found = [numbers(torch.utils.data.DataLoader(it, 7, num_workers=workers)) for it in sets]
    assert sorted(sum(found, [])) == list(range(120))


def test_the_seed_and_the_epoch_fix_the_order(make):
    assert list(make(shuffle=0)) == list(range(120))
    assert list(make(seed=1)) == list(make(seed=1)) != list(make(seed=2))
    loader = torch.utils.data.DataLoader(
        copy.deepcopy(make()), 7, num_workers=1, persistent_workers=True
    )
    first = numbers(loader)
    loader.dataset.set_epoch(1)
    assert first == list(make()) and numbers(loader) == list(loader.dataset) != first


@pytest.mark.parametrize("workers", [0, 3])
def test_a_loader_resumes_exactly_after_any_batch_and_again(make, workers):
    def loader():
        return fw.ResumableLoader(make(), 8, num_workers=workers)

    whole = loader()
    whole.dataset.set_epoch(2)
    batches, states = [], [whole.state_dict()]
    for batch in whole:
        batches.append(batch)
        states.append(pickle.loads(pickle.dumps(whole.state_dict())))
    for done, state in enumerate(states):
        once, twice = loader(), loader()
        once.load_state_dict(state)
        once.dataset.set_epoch(2)
        some = list(itertools.islice(once, 2))
        twice.load_state_dict(once.state_dict())
        assert numbers([*some, *twice]) == numbers(batches[done:]), done
    twice.dataset.set_epoch(3)
    assert sorted(numbers(twice)) == list(range(120))
    with pytest.raises(ValueError, match="another seed"):
        fw.ResumableLoader(make(seed=9)).load_state_dict(states[3])
    with pytest.raises(ValueError, match="resume as it was saved"):
        fw.ResumableLoader(make(), 8, num_workers=2).load_state_dict(states[3])


def test_a_data_set_resumes_by_itself(make):
    first, second = make(), make()
    start = list(itertools.islice(first, 37))
    second.load_state_dict(first.state_dict())
    assert start + list(second) == list(make()) == list(second)


@pytest.mark.parametrize("workers", [0, 2])
def test_torchdatas_loader_resumes_within_an_epoch_or_after_it(make, workers):
    stateful = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    first = stateful(make(), 8, num_workers=workers)
    start = numbers(itertools.islice(batches := iter(first), 3))
    state, rest = copy.deepcopy(first.state_dict()), numbers(batches)
    first.dataset.set_epoch(1)
    for epoch, wanted in enumerate([rest, numbers(first)]):
        second = stateful(make(), 8, num_workers=workers)
        second.load_state_dict(copy.deepcopy(state))
        second.dataset.set_epoch(epoch)
        assert sorted(numbers(second)) == sorted(wanted) and second.dataset.epoch == epoch
    assert sorted(start + rest) == list(range(120))


def test_a_worker_opens_only_the_files_of_its_span(fs, top, monkeypatch):
    fs.write_many({f"{top}/{n}": bytes(50) for n in range(40)})
    records, opened = fw.FixedRecords(f"{top}/*", 5, rank=3, world_size=10, client=fs), []
    monkeypatch.setattr(fs, "open", lambda path, real=fs.open: opened.append(path) or real(path))
    assert len(list(records)) == 40 and len(opened) <= 5


def test_shards_can_give_every_rank_the_same_count(fs, top):
    for name, count in enumerate([3, 50]):
        fs.write(f"{top}/{name}.tar", tar((f"{name}-{n}.a", b"") for n in range(count)))
    for rank in range(2):
        shards = fw.TarShards(f"{top}/*", samples_per_rank=21, rank=rank, world_size=2)
        assert len(list(torch.utils.data.DataLoader(shards, num_workers=2))) == len(shards) == 21
    fs.write(f"{top}/none", tar([]))
    with pytest.raises(ValueError, match="gets no samples"):
        list(fw.TarShards(f"{top}/none", samples_per_rank=1))


def test_files_that_are_cut_short_are_errors(fs, top):
    whole = tar([("a.x", bytes(600)), ("b.x", bytes(600))], tarfile.USTAR_FORMAT)
    spoilt = whole[:1540] + b"!" + whole[1541:]
    rotten = bytearray(gzip.compress(whole, 0))
    rotten[700] ^= 1
    for data in (
        b"",
        b"text" * 999,
        whole[:1536],
        whole[:2100],
        spoilt,
        rotten,
        gzip.compress(whole)[:60],
    ):
        fs.write(f"{top}/f", data)
        with pytest.raises(ValueError, match=f"{top}/f.*not a whole tar"):
            list(fw.TarShards(f"{top}/f"))
    with pytest.raises(ValueError, match="60 bytes.*records of 7"):
        fw.FixedRecords(f"{top}/f", 7)
    fs.write(f"{top}/f", tar([("a.jpg", b""), ("b.jpg", b""), ("a.cls", b"")]))
    with pytest.raises(ValueError, match="'a' are not side by side"):
        list(fw.TarShards(f"{top}/f"))
    with pytest.raises(FileNotFoundError, match="no file in the cluster matches"):
        fw.TarShards(f"{top}/*.tar")
