"""`make test-slurm`: needs root, and Debian's slurmctld, slurmd, slurm-client and iproute2."""

import platform

import pytest

from tests.support import TINY_PARAMS, Project, parse_executed_stages

SLURM_CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
StateSaveLocation={directory}
SlurmdSpoolDir={directory}/spool
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
JobCompType=jobcomp/filetxt
JobCompLoc={directory}/jobs.txt
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes=ALL Default=YES State=UP
"""
# It runs in its own network namespace, where host names resolve only if `lo` has a second address.
CLUSTER_SCRIPT = """
ip link set lo up && ip address add 127.0.0.2/8 dev lo
slurmctld -D >/dev/null 2>&1 &
slurmd -D >/dev/null 2>&1 &
trap 'kill $(jobs -p)' EXIT
for _ in $(seq 60); do sinfo -h 2>/dev/null | grep -q 'idle ' && break; sleep 1; done
shuffletruffle run --jobs 2 --launcher "srun --ntasks=1"
"""


@pytest.mark.slurm
def test_srun_launcher_runs_each_training_as_a_slurm_job(tmp_path):
    project = Project.clone(tmp_path / "project", TINY_PARAMS | {"lineup": ["plain_fc", "n_fc", "d_cnn"]})
    host = platform.node().partition(".")[0]
    (tmp_path / "slurm.conf").write_text(SLURM_CONFIG.format(host=host, directory=tmp_path))
    (tmp_path / "cluster.sh").write_text(CLUSTER_SCRIPT)
    project.run(f"unshare --net bash {tmp_path}/cluster.sh", SLURM_CONF=str(tmp_path / "slurm.conf"))
    assert (tmp_path / "jobs.txt").read_text().count("JobState=COMPLETED") == 3
    assert "srun" not in (project / "dvc.lock").read_text()
    assert parse_executed_stages(project.run("dvc repro")) == []
    assert [run.info.status for run in project.open_run_repository().search_runs("")] == ["FINISHED"] * 3
