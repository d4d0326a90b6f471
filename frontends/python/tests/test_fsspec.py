import pickle

import fsspec
import pytest
from fsspec.tests import abstract


class Fixtures(abstract.AbstractFixtures):
    @pytest.fixture
    def fs(self, lab):
        return fsspec.filesystem("fw")

    @pytest.fixture
    def fs_path(self, top):
        return top


class TestCopy(abstract.AbstractCopyTests, Fixtures):
    pass


class TestGet(abstract.AbstractGetTests, Fixtures):
    pass


class TestPut(abstract.AbstractPutTests, Fixtures):
    pass


class TestOpen(abstract.AbstractOpenTests, Fixtures):
    pass


class TestPipe(abstract.AbstractPipeTests, Fixtures):
    pass


def test_pandas_and_pyarrow_read_and_write_urls(top):
    import pandas as pd
    import pyarrow.dataset

    frame = pd.DataFrame({"n": range(1000), "odd": [n % 2 for n in range(1000)]})
    frame.to_csv(f"fw:/{top}/new/a.csv.gz", index=False)
    assert pd.read_csv(f"fw://{top}/new/a.csv.gz").equals(frame)
    frame.to_parquet(f"fw:/{top}/a.parquet")
    assert pd.read_parquet(f"fw:/{top}/a.parquet").equals(frame)
    frame.to_parquet(f"fw:/{top}/parts", partition_cols=["odd"])
    assert sorted(pd.read_parquet(f"fw:/{top}/parts").n) == list(range(1000))
    parts = pyarrow.dataset.dataset(f"{top}/parts", filesystem=fsspec.filesystem("fw"))
    assert parts.count_rows() == 1000


def test_hugging_face_datasets_saves_loads_and_streams(top, tmp_path):
    import datasets

    rows = datasets.Dataset.from_dict({"text": [f"row {n}" for n in range(100)]})
    rows.save_to_disk(f"fw:/{top}/saved")
    assert datasets.load_from_disk(f"fw:/{top}/saved").to_list() == rows.to_list()
    for number in range(2):
        rows.shard(2, number).to_parquet(f"fw:/{top}/parts/{number}.parquet")
    for streaming in (True, False):
        options = {"split": "train", "streaming": streaming, "cache_dir": str(tmp_path)}
        found = datasets.load_dataset("parquet", data_files=f"fw:/{top}/parts/*", **options)
        assert list(found) == rows.to_list()


def test_transactions_renames_ranges_and_symlinks(top):
    fs = pickle.loads(pickle.dumps(fsspec.filesystem("fw")))
    with pytest.raises(KeyError), fs.transaction:
        fs.pipe_file(f"{top}/lost", b"a")
        raise KeyError
    with fs.transaction:
        with fs.open(f"{top}/d/a[1]", "w") as file:
            file.write("0123456789")
        assert fs.find(top) == []
    inode = fs.info(f"{top}/d/a[1]")["ino"]
    fs.mv(f"{top}/d", f"{top}/e/f", recursive=True)
    assert fs.info(moved := f"{top}/e/f/a[1]")["ino"] == inode
    assert [fs.cat_file(moved, 2, 4), fs.cat_file(moved, -3), fs.cat_file(moved, 20)] == [
        b"23",
        b"789",
        b"",
    ]
    fs.mkdir(f"{top}/links")
    fs.client.symlink("..", f"{top}/links/up")
    assert fs.find(top) == [moved]
    fs.rm(f"{top}/links", recursive=True)
    fs.rm(moved)
    assert fs.find(top, withdirs=True) == [top, f"{top}/e", f"{top}/e/f"]


def test_an_outage_is_not_taken_for_missing_files(own_lab):
    fs = fsspec.filesystem("fw", cluster=own_lab.cluster, timeout=0.2)
    own_lab.kill("fsd1")
    for call in (fs.exists, fs.isdir, fs.isfile, fs.find, fs.glob):
        with pytest.raises(TimeoutError):
            call("/a*")
