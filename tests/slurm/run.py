"""Scratch under real Slurm and sshd. scripts/test-slurm runs this."""

import os
import signal
import statistics
import sys
import time
from pathlib import Path

from cluster import DRIVE, HOME, NODES, USER, Site, as_user, run, wait_for

SETTINGS = f"DIRS=({DRIVE})\nSTART_OPTIONS=(--size 256MiB)\n"
PLAN = """
[[in]]
from = "data"
to = "fw:/data"

[[out]]
from = "fw:/results"
to = "saved/{name}"
"""
# A comment reaches a script that runs as root.
PLAN_NAME = "it's a $(touch ran) plan.toml"
WITH_PLAN = f"--comment=flashweave-scratch={PLAN_NAME}"
TRAIN = f"""
cd {DRIVE}/scratch-$SLURM_JOB_ID
srun bash -ec 'diff -r ~/data data; cat data/* >results/$(hostname)'
"""


def configure(more=""):
    Path("/etc/default/flashweave-slurm").write_text(SETTINGS + more)
    Path("/etc/fuse.conf").write_text("user_allow_other\n")


def submit(script, *options):
    (HOME / "job").write_text(f"#!/bin/bash -e\n{script}")
    command = ["sbatch", "--parsable", "--nodes=3", *options, "job"]
    return run("runuser", "-u", USER, "--", *command, cwd=HOME).strip()


def finish(job):
    """Its state, once the epilogs have ended."""
    wait_for(f"job {job}", lambda: not run("squeue", "--noheader"))
    return run("squeue", "--noheader", "--states=all", "--format=%T", f"--jobs={job}").strip()


def report(job):
    return (HOME / f"flashweave-scratch-{job}.log").read_text()


def assert_saved(job):
    whole = b"".join(it.read_bytes() for it in sorted((HOME / "data").iterdir()))
    for node in NODES:
        result = HOME / "saved" / job / node
        assert result.read_bytes() == whole and result.owner() == USER


def a_user_starts_and_stops_it_over_ssh(site):
    (HOME / "nodes").write_text("# rack 1\r\n\r\ngpu[01-03]\r\ngpu02\r\n")
    options = f"--dir {DRIVE} --hosts nodes"
    Path("/etc/fuse.conf").write_text("#user_allow_other\n")
    for copies in 1, 2:
        times = {f"start {DRIVE}/mnt --copies {copies}": [], "stop": []}
        for _ in range(5):
            for command, seconds in times.items():
                begun = time.monotonic()
                as_user(f"flashweave scratch {command} {options}")
                seconds.append(time.monotonic() - begun)
            assert not site.leftovers()
        for command, seconds in times.items():
            low, middle, high = min(seconds), statistics.median(seconds), max(seconds)
            print(f"   {command}: {middle:.1f} s ({low:.1f} to {high:.1f})")


def the_prolog_stages_in_and_the_epilog_stages_out(site):
    configure("CACHE_SIZE=64MiB\n")
    cached = f"srun bash -ec '(($(du -sk {DRIVE}/flashweave-*/cache | cut -f1) > 1000))'"
    job = submit(cached + TRAIN, WITH_PLAN)
    assert finish(job) == "COMPLETED"
    assert_saved(job)
    assert not Path("/ran").exists() and not (HOME / "ran").exists()


def a_job_that_does_not_ask_gets_none(site):
    assert finish(submit(f"srun bash -c '[[ ! $(ls {DRIVE}) ]]'", "--comment=mine")) == "COMPLETED"


def a_checkpoint_that_one_rank_writes_as_it_is_cancelled_is_saved(site):
    last = f"sleep 4; echo last >{DRIVE}/scratch-$SLURM_JOB_ID/results/last; exit"
    (HOME / "rank").write_text(f"trap '{last}' TERM; touch ready; while :; do sleep 0.1; done")
    job = submit("srun --nodes=1 --nodelist=gpu03 bash rank", WITH_PLAN)
    wait_for("the rank", (HOME / "ready").exists)
    stranger = f"runuser -u nobody -- ls {DRIVE}/scratch-{job}/data 2>&1 || :"
    assert "Permission denied" in site.on("gpu02", stranger)
    run("scancel", job)
    assert finish(job) == "CANCELLED"
    assert (HOME / "saved" / job / "last").read_text() == "last\n"


def a_plan_that_only_root_may_read_cancels_the_job_and_drains_no_node(site):
    job = submit("touch started", "--comment=flashweave-scratch=/run/host_key")
    assert finish(job) == "CANCELLED"
    assert "Permission denied" in report(job) and not (HOME / "started").exists()


def one_task_of_an_array_whose_start_fails_is_cancelled_alone(site):
    # The last task has the array's own number.
    configure(
        "[[ $(squeue -hj $SLURM_JOB_ID -o '%A %K') != *\"$SLURM_JOB_ID 2\"* ]] || SSH=false\n"
    )
    options = "--comment=flashweave-scratch", "--array=1-2", "--nodes=1"
    job = submit("sleep 8; touch task-$SLURM_ARRAY_TASK_ID", *options)
    assert sorted(finish(job).split()) == ["CANCELLED", "COMPLETED"]
    assert [it.name for it in HOME.glob("task-*")] == ["task-1"]


def a_job_that_is_cancelled_while_it_stages_in_lets_its_nodes_go(site):
    (HOME / "slow.toml").write_text('[[in]]\nfrom = "s3://bucket/set"\nto = "fw:/set"\n')
    keys = f"sh -c 'touch {HOME}/staging; while kill -0 $PPID; do sleep 1; done'"
    config = f"[default]\nendpoint_url = http://127.0.0.1:9\ncredential_process = exec {keys}\n"
    (HOME / ".aws").mkdir()
    (HOME / ".aws/config").write_text(config)
    job = submit("touch started", "--comment=flashweave-scratch=slow.toml")
    wait_for("the stage-in", (HOME / "staging").exists)
    run("scancel", job)
    assert finish(job) == "CANCELLED"
    assert not (HOME / f"flashweave-scratch-{job}.log").exists()


def results_that_cannot_be_staged_out_are_kept_and_reported(site):
    configure("DRAIN_IF_LEFT=yes\n")
    job = submit(TRAIN + "chmod -w ~/saved", WITH_PLAN)
    finish(job)
    assert "NOT removed" in report(job) and "Permission denied" in report(job)
    assert site.states() == {"drain"}
    # As a site's other epilog might.
    for pid_file in site.work.glob("gpu*/*/*/pid"):
        os.kill(int(pid_file.read_text()), signal.SIGKILL)
    as_user("chmod u+w saved; " + report(job).partition("To go on: ")[2])
    assert_saved(job)
    run("scontrol", "update", "NodeName=gpu[01-03]", "State=RESUME")


def a_job_starts_and_stops_it_with_srun(site):
    # Without the epilog's help.
    configure("DIRS=()\n")
    start = f"flashweave scratch start {DRIVE}/scratch-$SLURM_JOB_ID --dir {DRIVE} --plan ~/it*"
    warned = f"{start}\nscancel --signal=USR1 $SLURM_JOB_ID; sleep 2"
    job = submit(f"export SLURM_LABELIO=1\n{warned}{TRAIN}flashweave scratch stop --dir {DRIVE}")
    assert finish(job) == "COMPLETED"
    assert_saved(job)


def one_that_a_job_does_not_stop_is_left_to_the_epilog(site):
    start = f"flashweave scratch start {DRIVE}/scratch-$SLURM_JOB_ID --dir {DRIVE} --plan ~/it*"
    job = submit(start + TRAIN)
    assert finish(job) == "COMPLETED"
    assert_saved(job)


def one_without_results_ends_with_its_job(site):
    configure("DIRS=()\n")
    start = f"flashweave scratch start {DRIVE}/mnt --dir {DRIVE}"
    assert finish(submit(start, "--ntasks-per-node=1")) == "COMPLETED"
    assert not site.leftovers()
    job = submit(f"{start}; touch running; sleep 1000")
    wait_for("the job", (HOME / "running").exists)
    run("scancel", job)
    assert finish(job) == "CANCELLED"


def the_second_node_steps_in_if_the_first_runs_no_epilog(site):
    configure("[[ $SLURMD_NODENAME/$SLURM_SCRIPT_CONTEXT != gpu01/epilog_slurmd ]] || exit 0\n")
    job = submit(TRAIN, WITH_PLAN)
    assert finish(job) == "COMPLETED"
    assert_saved(job)


CHECKS = [
    a_user_starts_and_stops_it_over_ssh,
    the_prolog_stages_in_and_the_epilog_stages_out,
    a_job_that_does_not_ask_gets_none,
    a_checkpoint_that_one_rank_writes_as_it_is_cancelled_is_saved,
    a_plan_that_only_root_may_read_cancels_the_job_and_drains_no_node,
    one_task_of_an_array_whose_start_fails_is_cancelled_alone,
    a_job_that_is_cancelled_while_it_stages_in_lets_its_nodes_go,
    results_that_cannot_be_staged_out_are_kept_and_reported,
    a_job_starts_and_stops_it_with_srun,
    one_that_a_job_does_not_stop_is_left_to_the_epilog,
    one_without_results_ends_with_its_job,
    the_second_node_steps_in_if_the_first_runs_no_epilog,
]


def main():
    site = Site(*map(Path, sys.argv[1:]))
    try:
        site.boot()
        (HOME / PLAN_NAME).write_text(PLAN)
        (HOME / "data").mkdir()
        for number in range(10, 40):
            (HOME / "data" / str(number)).write_bytes(os.urandom(100_000))
        for check in CHECKS:
            print("==", check.__name__.replace("_", " "), flush=True)
            configure()
            check(site)
            assert not site.leftovers()
            wait_for("the nodes to be idle", lambda: site.states() == {"idle"})
    except BaseException:
        site.show_logs()
        raise
    print("All have passed, under", run("sinfo", "--version").strip())


main()
