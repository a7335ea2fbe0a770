# shellcheck shell=bash
# What slurm/prolog and slurm/healthcheck share. Source it.
#
# Slurm gives these scripts next to no environment, so a site's settings go in /etc/tpbench/health.conf, or in a
# health.conf beside the scripts. It is a piece of shell:
#   TPBENCH_BINARY=/opt/tpbench/tpbench     the program; by default tpbench on PATH
#   TPBENCH_FLAGS=(--expect-gpus 4)         flags for `tpbench health`
#   PATH=$PATH:/opt/slurm/bin               where scontrol and slurmd are
#   export TPBENCH_LIBRARY_PATH=...         and any other variable that tpbench or its libraries need

export PATH=/usr/local/bin:/usr/bin:/bin:/usr/local/sbin:/usr/sbin${PATH:+:$PATH}
export TPBENCH_CACHE=${TPBENCH_CACHE:-/var/cache/tpbench}
TPBENCH_FLAGS=()
TPBENCH_LOCK=/run/tpbench-health.lock
# shellcheck disable=SC2034 # for the prolog
TPBENCH_GPU_FOLDER=/proc/driver/nvidia/gpus
for settings in /etc/tpbench/health.conf "$(dirname "${BASH_SOURCE[0]}")/health.conf"; do
    # shellcheck source=/dev/null
    [[ ! -f $settings ]] || source "$settings"
done

node=${SLURMD_NODENAME:-$(hostname --short)}

log() { logger --tag tpbench -- "$*" 2>/dev/null || echo "$*" >&2; }

# Whether a job other than the prolog's runs here. It may own a GPU that it is not using at this moment.
# A step's process is named as in `slurmstepd: [42.0]`. Under cgroup v2 there is also a `slurmstepd infinity`, for ever.
has_other_jobs() {
    local steps
    steps=$(pgrep --list-full --exact slurmstepd | grep --fixed-strings '[') &&
        grep --quiet --invert-match "\[${SLURM_JOB_ID:-none}\." <<<"$steps"
}

# check_node SECONDS [FLAG...]
# Checks this node. If it is faulty, drains it with tpbench's line as the reason, and fails.
#
# Two checks at once would slow each other, so it waits so many SECONDS for another to end, and is passive after that.
# Only status 1 with a line drains: a missing library or a bad flag is the same on every node.
# The line is left in $answer.
check_node() {
    local wait=$1 line status=0
    shift
    local flags=("${TPBENCH_FLAGS[@]}" "$@")
    if ! { exec 9>"$TPBENCH_LOCK" && flock --wait "$wait" 9; } && [[ " ${flags[*]} " != *" --passive "* ]]; then
        flags+=(--passive)
    fi
    # A process that is stuck in the driver must not inherit the lock.
    line=$("${TPBENCH_BINARY:-tpbench}" health "${flags[@]}" 2>&1 9>&-) || status=$?
    # shellcheck disable=SC2034 # for the prolog
    answer=$line
    ((status != 0)) || [[ $line == *" warning(s): "* ]] || return 0
    log "status $status: $line"
    line=$(sed -n '/^tpbench: warning: /d; /^tpbench: /{p;q}' <<<"$line")
    [[ $status == 1 && -n $line ]] || return 0
    # An administrator's reason stays.
    [[ $(sinfo --noheader --nodes "$node" --format %T) == *drain* ]] ||
        scontrol update NodeName="$node" State=DRAIN Reason="$line" || log "scontrol could not drain $node"
    return 1
}
