# shellcheck shell=bash
# Set-up that the other scripts share. Source it; it installs nothing until a function is called.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck disable=SC2034 # The scripts that source this one use it.
target=${CARGO_TARGET_DIR:-$root/target}

say() { printf '%s\n' "$*" >&2; }
fail() { say "error: $*"; exit 1; }
have() { command -v "$1" >/dev/null 2>&1; }

version() { sed -n 's/^version = "\(.*\)"$/\1/p' "$root/Cargo.toml"; }

# Runs apt-get as root, on fresh lists of packages. Says why and returns non-zero where it cannot.
apt_get() {
    local as_root=()
    have apt-get || { say "There is no apt-get here for: $*"; return 1; }
    if [ "$(id -u)" != 0 ]; then
        have sudo || { say "apt-get needs root, and there is no sudo for: $*"; return 1; }
        as_root=(sudo)
    fi
    local apt=("${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=120)
    # One unreachable source fails the update, while the others may still have the packages.
    "${apt[@]}" update >&2 || true
    "${apt[@]}" "$@" >&2
}

install_packages() {
    say "Installing $*"
    apt_get install -y --no-install-recommends "$@"
}

ensure_build_tools() {
    have cargo || PATH=$PATH:${CARGO_HOME:-$HOME/.cargo}/bin
    have cargo || fail "Rust is not installed; see https://rustup.rs"
    have cc && [ -e /etc/ssl/certs ] || install_packages build-essential ca-certificates ||
        have cc || fail "a C compiler is needed to link Rust programs"
}

# Looks where the llvm-sys crate looks. Debian ships llvm-config apart from the headers that it needs.
have_llvm() {
    local config
    for config in "${LLVM_SYS_221_PREFIX:+$LLVM_SYS_221_PREFIX/bin/llvm-config}" llvm-config-22 llvm-config; do
        if have "$config" && [[ $("$config" --version) == 22.* ]] &&
            [ -e "$("$config" --includedir)/llvm-c/Core.h" ]; then
            return 0
        fi
    done
    return 1
}

ensure_llvm() {
    have_llvm || { install_packages llvm-22-dev && have_llvm; }
}

# Sets `features` to the cargo flags for the most complete build that this machine allows.
choose_features() {
    ensure_build_tools
    features=()
    if ! ensure_llvm; then
        say "LLVM 22 could not be installed (where the distribution lacks it, https://apt.llvm.org has it)."
        say "Going on with Cranelift alone: CPU plans run slower, and there are no plans for real GPUs."
        features=(--no-default-features)
    fi
}

# A test that lacks its tool fails.
ensure_test_tools() {
    # The linker of AMD code, and the assembler of the LLVM release that the MUSA SDK is built on.
    if have_llvm; then
        have ld.lld-22 && have llvm-as-14 || install_packages lld-22 llvm-14 || fail "lld-22 and llvm-14 are needed"
    fi
    have strace && have qemu-x86_64 && have openssl || install_packages strace qemu-user openssl ||
        fail "the tests of plans as artifacts need strace, QEMU and OpenSSL"
    have chromium-headless-shell || have chromium || install_packages chromium-headless-shell ||
        fail "the tests of the explorer and the chat page need Chromium"
}

# ensure_hip_headers FOLDER: unpacks them there. Installing them would bring a driver, which the tests would find.
ensure_hip_headers() {
    [ -e "$1/usr/include/hip/hip_runtime_api.h" ] && return 0
    have c++ || install_packages build-essential
    mkdir -p "$1"
    (cd "$1" && apt_get download libamdhip64-dev && dpkg -x ./*.deb .) ||
        fail "the check of HIP's bindings needs the package libamdhip64-dev"
}

build_commands() {
    choose_features
    (cd "$root" && cargo build --release --locked "${features[@]}")
}

# ensure_venv FOLDER REQUIREMENTS...: a Python environment that is filled again when the requirements change.
ensure_venv() {
    local folder=$1 file arguments=()
    shift
    if cat "$@" | cmp -s - "$folder/installed.txt"; then
        return 0
    fi
    python3 -c 'import ensurepip' 2>/dev/null || install_packages python3 python3-venv ||
        fail "Python 3.11 or later is needed, with its venv module"
    for file in "$@"; do
        arguments+=(--requirement "$file")
    done
    python3 -m venv "$folder"
    "$folder/bin/pip" install --quiet --disable-pip-version-check "${arguments[@]}" >&2
    cat "$@" >"$folder/installed.txt"
}

# llama.cpp, built for this processor, in .venv.
ensure_peer() {
    have c++ || install_packages build-essential || fail "a C++ compiler is needed to build llama.cpp"
    [ -e "$root/.venv/installed.txt" ] || say "Building llama.cpp for this processor"
    # A wheel from pip's cache may have been built for another processor or without a GPU.
    PIP_NO_CACHE_DIR=1 ensure_venv "$root/.venv" "$root/bench/requirements.txt"
}
