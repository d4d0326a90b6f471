"""The tools of a training job, unmodified, on two nodes."""

import os
import sqlite3
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from checking import main, noise, on_each
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from safetensors.torch import save_file

WEIGHTS = noise(3_000_000)


def state(seed):
    generator = torch.Generator().manual_seed(seed)
    return {f"layer{n}": torch.randn(300 - seed, 1000, generator=generator) for n in range(8)}


def same(one, other):
    return one.keys() == other.keys() and all(torch.equal(one[key], other[key]) for key in one)


def checkpoints(a, b):
    for seed in range(3):
        torch.save(state(seed), a / "model.pt")
        assert same(torch.load(b / "model.pt", mmap=seed == 1), state(seed))
        save_file(state(seed), b / "model.safetensors")
        with safe_open(a / "model.safetensors", "pt") as file:
            assert same({key: file.get_tensor(key) for key in file.offset_keys()}, state(seed))


def distributed(rank, mount):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    os.makedirs(mount / "run", exist_ok=True)
    dist.init_process_group("gloo", f"file://{mount}/run/store", rank=rank, world_size=4)
    dcp.save(state(1), checkpoint_id=mount / "run/step")
    loaded = {key: torch.zeros_like(value) for key, value in state(1).items()}
    dcp.load(loaded, checkpoint_id=mount / "run/step")
    assert same(loaded, state(1))
    dist.destroy_process_group()


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(200)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", '"' + "b" * 64 + '"')
        self.send_header("Content-Length", str(len(WEIGHTS)))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(WEIGHTS)


def download(endpoint, _, mount):
    path = hf_hub_download("some/model", "weights.bin", cache_dir=mount / "hub", endpoint=endpoint)
    with open(path, "rb") as file:
        assert os.path.islink(path) and file.read() == WEIGHTS


def fill_rows(rank, mount):
    rows = numpy.memmap(mount / "rows", numpy.int64, "r+", shape=(400, 512))
    rows[rank::4] = rank + 1
    rows.flush()


def insert(rank, mount):
    with sqlite3.connect(mount / "db", timeout=120, isolation_level=None) as database:
        for _ in range(25):
            database.execute("insert into ranks values (?)", (rank,))


def all_work(a, b):
    torch.set_num_threads(1)
    nodes = [a, b] * 2
    on_each(nodes, distributed)
    checkpoints(a, b)
    hub = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    threading.Thread(target=hub.serve_forever, daemon=True).start()
    on_each(nodes, partial(download, f"http://127.0.0.1:{hub.server_port}"))
    numpy.memmap(a / "rows", numpy.int64, "w+", shape=(400, 512)).flush()
    on_each(nodes, fill_rows)
    assert (
        numpy.fromfile(b / "rows", numpy.int64).reshape(100, 4, 512).T[0].T == [1, 2, 3, 4]
    ).all()
    sqlite3.connect(a / "db").execute("create table ranks (rank)").connection.close()
    on_each(nodes, insert)
    database = sqlite3.connect(b / "db")
    assert database.execute("select count(*), sum(rank) from ranks").fetchone() == (100, 150)
    assert database.execute("pragma integrity_check").fetchone() == ("ok",)


main(globals())
