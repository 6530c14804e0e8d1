# Shell functions that set a machine up. The scripts beside this file, the benchmark and CI source it.
# shellcheck shell=bash

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# What these functions install outside the system's packages. It is safe to delete.
TOOLS=${DIFFC_TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/diffc-tools}

# Installs Debian packages, or fails with the command that would.
apt_install() {
    local as_root=()
    [ "$(id -u)" -eq 0 ] || as_root=(sudo)
    echo "Installing $*" >&2
    if command -v apt-get >/dev/null && "${as_root[@]}" apt-get update -qq >&2 &&
        "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "$@" >&2; then
        return
    fi
    echo "Could not install them. On Debian or Ubuntu, run as root: apt-get install $*" >&2
    return 1
}

has_vulkan_loader() {
    [[ $(PATH=$PATH:/sbin:/usr/sbin ldconfig -p 2>/dev/null) == *libvulkan.so.1* ]]
}

# macOS has Metal and Windows has DirectX 12. Linux needs Vulkan's loader and a driver for it.
ensure_driver() {
    [ "$(uname -s)" = Linux ] || return 0
    local drivers=${VK_DRIVER_FILES:-${VK_ICD_FILENAMES:-}}
    drivers+=$(find /usr/share/vulkan/icd.d /usr/local/share/vulkan/icd.d /etc/vulkan/icd.d -name '*.json' 2>/dev/null || true)
    if [ -n "$drivers" ] && has_vulkan_loader; then
        return
    fi
    echo "This machine has no Vulkan driver. Mesa has drivers for most GPUs, and one that needs none." >&2
    apt_install libvulkan1 mesa-vulkan-drivers && return
    echo "On Fedora: dnf install vulkan-loader mesa-vulkan-drivers" >&2
    echo "On Arch:   pacman -S vulkan-icd-loader vulkan-swrast" >&2
    return 1
}

# Prints the VK_DRIVER_FILES value for Mesa 26.2's software driver, installing it first if need be.
mesa_26() {
    local prefix=$TOOLS/mesa-26.2
    local manifest
    manifest=$prefix/share/vulkan/icd.d/lvp_icd.$(uname -m).json
    if [ ! -e "$manifest" ]; then
        if ! command -v micromamba >/dev/null; then
            echo "Mesa 26.2 comes from conda-forge: install micromamba, and run this again." >&2
            return 1
        fi
        micromamba create -y -q -p "$prefix" -c conda-forge 'mesa-lavapipe=26.2' >&2 || return 1
    fi
    has_vulkan_loader || apt_install libvulkan1 || return 1
    echo "$manifest"
}

# Prints the path of llama.cpp's library that rounds weights into blocks. It needs none of the package's dependencies.
ggml_library() {
    local prefix=$TOOLS/llama.cpp-9222
    local library=$prefix/lib/libggml-base.so
    [ -e "$library" ] || micromamba create -y -q --no-deps -p "$prefix" -c conda-forge 'llama.cpp=9222=cpu*' >&2 || return 1
    echo "$library"
}

# Prints a folder with Debian 12's backport of Mesa 25, unpacking it first if need be. Its Radeon driver
# has cooperative matrices, and can pretend a GPU. The folder has its manifest, radv.json, and lib/.
radv_25() {
    local prefix=$TOOLS/radv-25
    if [ ! -e "$prefix/radv.json" ]; then
        local mirror package
        # shellcheck disable=SC2016 # apt fills in this field.
        mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' 'Release: bookworm' | sed -n 1p)
        if [ -z "$mirror" ]; then
            echo "Mesa 25's Radeon driver comes from Debian 12's backports: run this on Debian 12." >&2
            return 1
        fi
        # The system's own Mesa brings the other libraries that the backport needs, such as LLVM.
        { has_vulkan_loader && dpkg -s mesa-vulkan-drivers >/dev/null 2>&1; } ||
            apt_install libvulkan1 mesa-vulkan-drivers || return 1
        # apt gets lists of its own, so that the system's sources and packages stay as they are.
        local scratch=$prefix/apt
        local apt=(apt-get -qq -o "Dir::Etc::SourceList=$scratch/sources.list" -o Dir::Etc::SourceParts=-
            -o "Dir::State::Lists=$scratch/lists" -o "Dir::Cache=$scratch" -o "APT::Sandbox::User=$(id -un)")
        rm -rf "$prefix" && mkdir -p "$scratch/lists/partial" "$prefix/lib" || return 1
        echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror bookworm-backports main" \
            >"$scratch/sources.list"
        echo "Unpacking Mesa 25 into $prefix" >&2
        (cd "$scratch" && "${apt[@]}" update &&
            "${apt[@]}" download {mesa-vulkan-drivers,libdrm2,libdrm-amdgpu1}/bookworm-backports) >&2 || return 1
        for package in "$scratch"/*.deb; do
            dpkg-deb --extract "$package" "$scratch/files" || return 1
        done
        mv "$scratch"/files/usr/lib/*/{libvulkan_radeon.so,libdrm*} "$prefix/lib" || return 1
        # The manifest names its library without a folder, so LD_LIBRARY_PATH decides which one is loaded.
        mv "$scratch"/files/usr/share/vulkan/icd.d/radeon_icd*.json "$prefix/radv.json" || return 1
        rm -rf "$scratch"
    fi
    echo "$prefix"
}

# python_environment NAME REQUIREMENTS prints the bin folder of an environment with those packages.
python_environment() {
    local folder=$TOOLS/$1
    [ -x "$folder/bin/pip" ] || python3 -m venv "$folder" >&2 || return 1
    "$folder/bin/pip" install -q -r "$2" >&2 || return 1
    echo "$folder/bin"
}

# Installs the packages of package.json, unless they are there.
node_modules() {
    command -v npm >/dev/null || apt_install nodejs npm || return 1
    [ "$ROOT/node_modules/.package-lock.json" -nt "$ROOT/package-lock.json" ] ||
        (cd "$ROOT" && npm ci --ignore-scripts --no-audit --no-fund >&2)
}

# Prints the path of $CHROMIUM or of Debian's chromium, installing that if need be.
chromium_path() {
    command -v "${CHROMIUM:-chromium}" || { apt_install chromium && command -v chromium; }
}

# Builds the release binary, and prints its path.
release_binary() {
    (cd "$ROOT" && cargo build --release --locked -p diffc >&2 && cd "${CARGO_TARGET_DIR:-target}" && echo "$PWD/release/diffc")
}
