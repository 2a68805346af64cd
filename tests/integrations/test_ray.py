"""Jobs on a real Ray cluster of two nodes. `make test-ray` runs this in a network namespace of its
own, so that Ray can reach nothing but loopback."""

import contextlib
import subprocess
import sys

import psutil
import pytest
import ray
import ray.cluster_utils

import kapitsa
from support.batches import choices, read_lines, sampled_rows, write_rows
from support.gate import wait_until

ROWS = sampled_rows(400, max_tokens=500)
NODE = {"num_cpus": 1, "object_store_memory": 100 << 20}


@pytest.fixture
def cluster(loopback_only, monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    nodes = ray.cluster_utils.Cluster()
    try:
        nodes.add_node(node_ip_address="127.0.0.1", include_dashboard=False, **NODE)
        nodes.add_node(node_ip_address="127.0.0.2", **NODE)
        yield nodes
    finally:
        ray.shutdown()
        nodes.shutdown()


def command(model, source, out, *flags):
    return [sys.executable, "-m", "kapitsa", "batch", model, source, out, *flags]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("job") / "in", ROWS)


@pytest.fixture(scope="module")
def expected(tiny, source):
    subprocess.run(command(tiny, source, source.with_name("out"), "--threads=1"), check=True)
    return choices(source.with_name("out"))


def engines_on(node):
    (raylet,) = node.all_processes["raylet"]
    found = []
    for child in psutil.Process(raylet.process.pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if "MapBatches(_Worker)" in " ".join(child.cmdline()):
                found.append(child)
    return found


def lines_in(path):
    return path.read_bytes().count(b"\n") if path.exists() else 0


@pytest.mark.parametrize("lost", ["worker", "node"])
def test_a_job_outlives_a_loss(cluster, tiny, source, expected, tmp_path, lost):
    out, (second,) = tmp_path / "out", cluster.worker_nodes
    with subprocess.Popen(command(tiny, source, out, "--ray", cluster.address)) as job:
        wait_until(lambda: lines_in(out) > 0 and engines_on(second))
        (_,), (engine,) = engines_on(cluster.head_node), engines_on(second)
        engine.kill() if lost == "worker" else cluster.remove_node(second, allow_graceful=False)
        assert lines_in(out) <= len(ROWS) // 2
    assert job.returncode == 0
    assert choices(out) == expected


def test_a_job_moves_between_one_machine_and_ray(cluster, tiny, source, expected, tmp_path):
    out, flags = tmp_path / "out", ("--ray", cluster.address)
    out.write_bytes(source.with_name("out").read_bytes()[:-20_000])

    def errors(*arguments):
        done = subprocess.run(
            command(*arguments, *flags), stderr=subprocess.PIPE, text=True, check=False
        )
        assert "Traceback" not in done.stderr
        return done.stderr.splitlines()[-1] if done.returncode else None

    assert "came from precision q8, not q4" in errors(tiny, source, out, "--quantize=q4")
    assert "there is no model at" in errors(tmp_path / "none", source, out)
    assert "has 2 CPUs" in errors(tiny, source, out, "--threads=2")
    assert errors(tiny, source, out) is None
    assert choices(out) == expected
    assert len({line["job"]["started"] for line in read_lines(out)}) == 1


def test_batch_generator_serves_map_batches(cluster, tiny):
    ray.init(cluster.address)
    options = {"max_tokens": 9}
    rows = [{"messages": row["messages"]} for row in ROWS[:20]]
    replies = ray.data.from_items(rows).map_batches(
        kapitsa.BatchGenerator,
        fn_constructor_kwargs={"model": str(tiny), "options": options, "threads": 1},
        compute=ray.data.ActorPoolStrategy(size=2),
        batch_size=8,
        num_cpus=1,
    )
    llm, found = kapitsa.load(tiny), replies.take_all()
    assert len(found) == len(rows)
    for row in found:
        assert (row["text"], row["error"]) == (llm.generate(row["messages"], **options).text, "")
