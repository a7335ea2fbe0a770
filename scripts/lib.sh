# shellcheck shell=bash
# What the scripts share: messages, and installing whatever is missing. Source it.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# Downloaded tools, shared by all checkouts.
TOOLS=${XDG_CACHE_HOME:-$HOME/.cache}/tpbench-tools
# NVIDIA's libraries, where scripts/setup had to install them.
CUDA_WHEELS=$ROOT/.cuda
GRACE=aarch64-unknown-linux-gnu
# The Rust that builds for aarch64 where rustup cannot add the target.
CONDA_RUST=1.94.0
# Optimising tpbench takes minutes, so it is left out where nothing is timed. Its dependencies stay optimised.
# shellcheck disable=SC2034
UNOPTIMISED=(--release --locked --config profile.release.package.tpbench.opt-level=0)

say() { printf '==> %s\n' "$*" >&2; }

die() {
    printf '%s: %s\n' "${0##*/}" "$*" >&2
    exit 3
}

have() { command -v "$1" >/dev/null; }

# Prints the comment at the head of the running script.
usage() { sed -n '2,/^[^#]/s/^# \?//p' "$0"; }

is_installed() { [[ $(dpkg-query --show --showformat '${db:Status-Status}' "$1" 2>/dev/null) == installed ]]; }

# need_packages [COMMAND:]PACKAGE...
# Installs the apt packages that are missing. COMMAND on PATH, say from a module, stands for its package.
need_packages() {
    local wanted missing=() sudo=()
    for wanted; do
        if [[ $wanted == *:* ]] && have "${wanted%:*}"; then continue; fi
        is_installed "${wanted#*:}" || missing+=("${wanted#*:}")
    done
    ((${#missing[@]})) || return 0
    if ! have apt-get; then
        say "no apt here: if a step below fails, install or load this system's form of: ${missing[*]}"
        return
    fi
    if ((EUID != 0)); then
        have sudo || die "packages are missing and there is no sudo: as root, run apt-get install ${missing[*]}"
        sudo=(sudo)
    fi
    say "installing ${missing[*]}"
    local apt=("${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get --quiet --yes)
    "${apt[@]}" update || say "apt-get update failed: going on with the package lists at hand"
    "${apt[@]}" install --no-install-recommends "${missing[@]}" ||
        die "apt could not install the packages: as root, run apt-get install ${missing[*]}"
}

rust_is_at_least() {
    local version
    version=$(cargo --version 2>/dev/null | cut -d' ' -f2) || return
    printf '%s\n' "$1" "$version" | sort --version-sort --check=quiet
}

# Puts a cargo no older than Cargo.toml's rust-version on PATH. An existing default toolchain stays the default.
need_rust() {
    local oldest
    oldest=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' "$ROOT/Cargo.toml")
    rust_is_at_least "$oldest" && return
    PATH=${CARGO_HOME:-$HOME/.cargo}/bin:$PATH
    rust_is_at_least "$oldest" && return
    export RUSTUP_TOOLCHAIN=stable
    rust_is_at_least "$oldest" && return
    say "installing Rust with rustup, since tpbench needs $oldest or newer"
    if have rustup; then
        rustup toolchain install stable --profile minimal --no-self-update || true
    else
        need_packages curl:curl ca-certificates
        curl --proto '=https' --tlsv1.2 --fail --silent --show-error https://sh.rustup.rs |
            sh -s -- -y --no-modify-path --profile minimal || true
    fi
    rust_is_at_least "$oldest" || die "rustup could not install Rust: put a cargo of $oldest or newer on PATH"
}

# Puts a Rust with aarch64's standard library on PATH, or fails.
need_grace_rust() {
    [[ -d $(rustc --print target-libdir --target "$GRACE") ]] && return
    have rustup && timeout 300 rustup target add "$GRACE" && return
    local folder=$TOOLS/rust-$CONDA_RUST
    if [[ ! -d $folder/lib/rustlib/$GRACE ]]; then
        have micromamba || return
        micromamba create --yes --quiet --prefix "$folder" --override-channels --channel conda-forge \
            "rust=$CONDA_RUST" "rust-std-$GRACE=$CONDA_RUST" || return
    fi
    PATH=$folder/bin:$PATH
}

# All that `cargo build` and `mpirun` need.
need_build_tools() {
    need_packages cc:build-essential pkg-config:pkg-config mpicc:libopenmpi-dev mpirun:openmpi-bin \
        libhwloc-dev libudev-dev libclang-dev jq:jq
    need_rust
}

# build COMMAND ARGUMENT...
# Runs a cargo command that builds, and prints a JSON line {name, test, path} for each of its executables.
build() {
    cargo "$@" --release --locked --manifest-path "$ROOT/Cargo.toml" --message-format json-render-diagnostics |
        jq --compact-output 'select(.executable) | {name: .target.name, test: .profile.test, path: .executable}'
}

# need_wheels FOLDER REQUIREMENT...
# Installs Python wheels in a folder of their own, unless a finished install of the same ones is there.
need_wheels() {
    local folder=$1 stamp=$1/.requirements
    shift
    [[ -f $stamp && $(<"$stamp") == "$*" ]] && return
    python3 -m pip --version &>/dev/null || need_packages python3-pip
    say "installing $* in $folder"
    python3 -m pip install --quiet --upgrade --only-binary :all: --target "$folder" "$@" ||
        die "pip could not install $*: check its access to a package index, and the space in $folder"
    echo "$*" >"$stamp"
}

# Lets tpbench find the libraries that scripts/setup installed, if it did.
use_cuda_wheels() {
    if [[ -d $CUDA_WHEELS ]]; then
        export TPBENCH_LIBRARY_PATH=${TPBENCH_LIBRARY_PATH:+$TPBENCH_LIBRARY_PATH:}$CUDA_WHEELS
    fi
}
