# shellcheck shell=bash
# What profile-nsys and profile-ncu share. Source it.

# shellcheck source=scripts/lib.sh
source "$(dirname "${BASH_SOURCE[0]}")/lib.sh"

# mpirun's variables come first: inside an allocation, its ranks also inherit Slurm's.
RANK=${OMPI_COMM_WORLD_RANK:-${PMIX_RANK:-${PMI_RANK:-${PALS_RANKID:-${SLURM_PROCID:-0}}}}}
RANKS=${OMPI_COMM_WORLD_SIZE:-${PMI_SIZE:-${SLURM_STEP_NUM_TASKS:-}}}
# The profiler's options.
options=()

# Every rank meets the same mistake, and one message is enough.
refuse() {
    if ((RANK == 0)); then printf '%s: %s\n' "${0##*/}" "$*" >&2; else sleep 1; fi
    exit 2
}

# find_tool VARIABLE NAME PLACE
# Prints the variable's value, or the first NAME that works: on PATH, or at PLACE in an Nsight Compute.
find_tool() {
    local variable=$1 name=$2 place=$3 folder found folders=() candidates=("$2")
    if [[ -n ${!variable:-} ]]; then
        have "${!variable}" || die "$variable is ${!variable}, which is no program: set it to the path of $name"
        echo "${!variable}"
        return
    fi
    if found=$(command -v "${NCU:-ncu}"); then folders+=("$(dirname "$(realpath "$found")")"); fi
    folders+=("${CUDA_HOME:-/usr/local/cuda}"/nsight-compute*/ /opt/nvidia/nsight-compute/*/)
    for folder in "${folders[@]}"; do
        mapfile -t -O "${#candidates[@]}" candidates < <(compgen -G "${folder%/}/$place")
    done
    for found in "${candidates[@]}"; do
        "$found" --version &>/dev/null && command -v "$found" && return
    done
    die "$name is not on PATH: load its module, or set $variable to its path"
}

# has_option NAME...
has_option() {
    local name option
    for name; do
        for option in "${options[@]}"; do [[ ${option%%=*} != "$name" ]] || return 0; done
    done
    return 1
}

# Adds each --NAME=VALUE unless the user has given that name.
by_default() {
    local option
    for option; do has_option "${option%%=*}" || options+=("$option"); done
}

# has_flag FLAG COMMAND...
has_flag() { [[ " ${*:2} " == *" $1 "* ]]; }

# require_flag FLAG WHY COMMAND...
# The wrappers take any program, and know only tpbench's flags.
require_flag() {
    [[ ${3##*/} != tpbench ]] || has_flag "$1" "${@:3}" || refuse "$2: give tpbench $1"
}

# is_chosen LIST
# Whether this rank is in a list such as 0,4-7.
is_chosen() {
    local range first last chosen=1
    [[ $1 =~ ^[0-9]+(-[0-9]+)?(,[0-9]+(-[0-9]+)?)*$ ]] || refuse "'$1' is not a list of ranks: write one like 0,4-7"
    for range in ${1//,/ }; do
        first=$((10#${range%-*})) last=$((10#${range#*-}))
        ((first <= last)) || refuse "the range $range is empty: write the lower rank first"
        [[ -z $RANKS ]] || ((last < RANKS)) || refuse "there is no rank $last: choose from 0 to $((RANKS - 1))"
        if ((first <= RANK && RANK <= last)); then chosen=0; fi
    done
    return "$chosen"
}

# output_in FOLDER
# Prints this rank's file, without the profiler's extension.
output_in() {
    mkdir -p "$1" || die "cannot make the folder $1: name another with --folder=DIR"
    echo "$1/rank$RANK"
}
