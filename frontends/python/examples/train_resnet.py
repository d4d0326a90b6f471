"""Trains ResNet-18 from a cluster, saves checkpoints there, and resumes from the last one.

    flashweave up --dir lab && export FLASHWEAVE_CLUSTER=$PWD/lab/cluster.toml
    torchrun --standalone --nproc-per-node 2 train_resnet.py --steps 6

It needs torch and torchvision, and runs on the CPU. Where --data is missing, it makes up a small
data set. Only the lines that name `fw` differ from a script for local disks.
"""

import argparse
import io
import itertools
from typing import Any

import flashweave
import flashweave.torch as fw
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.utils.data import DataLoader, DistributedSampler
from torchvision import models, transforms


def make_up_images(fs: flashweave.Client, root: str) -> None:
    """Noise, with a colour for each class."""
    for channel, colour in enumerate(["red", "green", "blue"]):
        files = {}
        for number in range(64):
            pixels, jpeg = torch.rand(3, 96, 96) / 2, io.BytesIO()
            pixels[channel] += 0.5
            transforms.functional.to_pil_image(pixels).save(jpeg, "JPEG")
            files[f"{root}.new/{colour}/{number}.jpg"] = jpeg.getvalue()
        fs.makedirs(f"{root}.new/{colour}", exist_ok=True)
        fs.write_many(files)
    fs.rename(f"{root}.new", root)


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def train(fs: flashweave.Client, options: argparse.Namespace) -> None:
    torch.manual_seed(0)
    prepare = transforms.Compose([transforms.Resize((64, 64)), transforms.ToTensor()])
    images = fw.ImageFolder(options.data, transform=prepare)
    sampler = DistributedSampler[int](images)
    model = torch.nn.parallel.DistributedDataParallel(
        models.resnet18(num_classes=len(images.classes))
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)

    def state(step: int) -> dict[str, Any]:
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "step": step}

    saved = state(0)
    if fs.exists(options.checkpoint):
        dcp.load(saved, storage_reader=fw.CheckpointReader(options.checkpoint))
        set_state_dict(
            model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
        )
        say(f"resumed after step {saved['step']}")

    def batches() -> Any:
        for epoch in itertools.count():
            sampler.set_epoch(epoch)
            yield from torch.utils.data.BatchSampler(sampler, 8, drop_last=True)

    left = list(itertools.islice(batches(), saved["step"], options.steps))
    loader = DataLoader(images, batch_sampler=left, num_workers=2, multiprocessing_context="fork")
    for step, (pixels, labels) in enumerate(loader, saved["step"] + 1):
        loss = torch.nn.functional.cross_entropy(model(pixels), labels)
        optimizer.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        say(f"step {step}: loss {loss.item():.6f}")
        if step % options.save_every == 0 or step == options.steps:
            dcp.save(state(step), storage_writer=fw.CheckpointWriter(options.checkpoint))
            say(f"saved step {step}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Train ResNet-18 from a Flashweave cluster.")
    parser.add_argument("--data", default="/colours", help="a directory for each class")
    parser.add_argument("--checkpoint", default="/checkpoints/resnet18")
    parser.add_argument("--steps", type=int, default=6, help="the step to stop after")
    parser.add_argument("--save-every", type=int, default=3, metavar="STEPS")
    options = parser.parse_args()
    dist.init_process_group("gloo")
    fs = flashweave.connect()
    if dist.get_rank() == 0 and not fs.exists(options.data):
        make_up_images(fs, options.data)
    dist.barrier()
    train(fs, options)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
