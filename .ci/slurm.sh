# Source this as root to start a one-node Slurm on loopback, with its files in $slurm_folder.
# It checks nobody's identity, so any local user could run jobs as root: use it only on a throwaway machine.
if ! command -v slurmctld > /dev/null; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends slurmctld slurmd slurm-client > /dev/null
fi
export SLURM_CONF=$slurm_folder/slurm.conf NANOBST_TEST_SLURM=1
mkdir -p "$slurm_folder"/{state,spool}
echo "Name=gpu File=/dev/full,/dev/zero" > "$slurm_folder/gres.conf" # two GPUs in name only
cat > "$SLURM_CONF" << END
ClusterName=one
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=5
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
StateSaveLocation=$slurm_folder/state
SlurmdSpoolDir=$slurm_folder/spool
SlurmctldPidFile=$slurm_folder/ctld.pid
SlurmdPidFile=$slurm_folder/d.pid
SlurmdParameters=config_overrides
ReturnToService=2
NodeName=$(hostname -s) NodeAddr=127.0.0.1 CPUs=2 Gres=gpu:2
PartitionName=usual Nodes=ALL Default=YES
PartitionName=urgent Nodes=ALL PriorityTier=2
END
slurmctld -D > "$slurm_folder/ctld.log" 2>&1 &
slurm_ids=$!
slurmd -D > "$slurm_folder/d.log" 2>&1 &
slurm_ids+=" $!"
