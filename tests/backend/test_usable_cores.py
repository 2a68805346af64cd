"""The default thread count follows CPU quotas and affinity."""

import os
import subprocess
import sys

import pytest

from kapitsa import _core

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="cgroups belong to Linux")


def v2(group, quota):
    return {f"sys/fs/cgroup/{group}/cpu.max": f"{quota} 100000\n"}


def v1(group, quota):
    return {
        f"sys/fs/cgroup/{group}/cpu.cfs_quota_us": f"{quota}\n",
        f"sys/fs/cgroup/{group}/cpu.cfs_period_us": "100000\n",
    }


def fake_root(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)
    return str(root)


IN_V2 = {"proc/self/cgroup": "0::/pod/app\n"}
IN_V1 = {"proc/self/cgroup": "5:cpuset:/other\n4:cpu,cpuacct:/pod/app\n"}
LAYOUTS = {
    "v2": lambda quota: v2(".", quota),
    "v2 own group": lambda quota: IN_V2 | v2("pod", "max") | v2("pod/app", quota),
    "v2 ancestor": lambda quota: IN_V2 | v2("pod", quota) | v2("pod/app", 6_400_000),
    "v1": lambda quota: v1("cpu", quota),
    "v1 own group": lambda quota: IN_V1 | v1("cpu,cpuacct", -1) | v1("cpu,cpuacct/pod/app", quota),
    "v1 ancestor": lambda quota: IN_V1 | v1("cpu/pod", quota) | v1("cpu/pod/app", -1),
}


@pytest.fixture
def cpus():
    allowed = os.sched_getaffinity(0)
    if len(allowed) < 2:
        pytest.skip("one CPU leaves nothing to limit")
    return allowed


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("quota", "threads"), [(250_000, 2), (190_000, 1), (20_000, 1)])
def test_a_quota_is_rounded_down_to_at_least_one(tmp_path, cpus, layout, quota, threads):
    assert _core.usable_cores(fake_root(tmp_path, LAYOUTS[layout](quota))) == threads


@pytest.mark.parametrize(
    "files",
    [
        {},
        v2(".", "max"),
        v1("cpu", -1),
        v2(".", "nonsense") | {"proc/self/cgroup": "nonsense"},
        IN_V2 | v2("pod/neighbour", 100_000),
        IN_V1 | v1("cpu/other", 100_000),
    ],
)
def test_without_a_quota_of_its_own_every_allowed_cpu_counts(tmp_path, cpus, files):
    assert _core.usable_cores(fake_root(tmp_path, files)) == len(cpus)


def test_hardware_threads_of_one_core_count_once(tmp_path, cpus):
    files = {f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": "0-99" for n in cpus}
    assert _core.usable_cores(fake_root(tmp_path, files)) == 1


def test_a_smaller_affinity_mask_wins(tmp_path, cpus):
    code = (
        f"import os, sys; os.sched_setaffinity(0, [{min(cpus)}]); from kapitsa import _core;"
        "print(_core.usable_cores(sys.argv[1]))"
    )
    root = fake_root(tmp_path, v2(".", 250_000))
    assert subprocess.check_output([sys.executable, "-c", code, root], text=True) == "1\n"
