# Detects how certbot is installed, and installs certbot-dns-freens in the matching way:
#
#     debian  certbot is Debian's package, so build and install a Debian package.
#     snap    certbot is a snap, so install into a separate virtual environment, /opt/freens.
#     venv    certbot is in /opt/certbot or is missing, so install both into /opt/certbot.

package=python3-certbot-dns-freens

# Sets $certbot to debian, snap or venv. Exits with an error if the host has more than one certbot,
# or a certbot that was installed in some other way.
find_certbot() {
    certbot=
    [ ! -e /opt/certbot/bin/certbot ] || certbot=venv
    for directory in $(echo "$PATH" | tr : ' '); do
        [ -e "$directory/certbot" ] || continue
        kind=$(kind_of_certbot "$(realpath "$directory/certbot")")
        [ "$kind" != other ] ||
            fail "This script cannot add the FreeNS plugin to $directory/certbot. It supports only certbot from" \
                "the Debian package, from the snap, or in /opt/certbot. Nothing was changed, because installing" \
                "a second certbot could break your renewals." \
                "To install the plugin manually, see docs/install.md#another-certbot."
        [ "${certbot:=$kind}" = "$kind" ] || refuse_two_certbots "$certbot $kind"
    done
    : "${certbot:=venv}"
}

kind_of_certbot() {
    case $1 in
    "$(realpath -m /opt/certbot)"/*) echo venv ;;
    */snap) echo snap ;;
    *) if dpkg-query --search "$1" 2>/dev/null | grep -q '^certbot:'; then echo debian; else echo other; fi ;;
    esac
}

refuse_two_certbots() {
    problem="certbot is installed twice on this host, and the two copies could break each other's renewals. Nothing was changed."
    case $1 in
    *debian*)
        fail "$problem" \
            "Never run 'apt-get purge certbot', now or later, because purging deletes all your certificates." \
            "Remove Debian's certbot package with this command, then run packaging/install again:" \
            "  apt-get remove certbot"
        ;;
    *)
        fail "$problem" "Remove the certbot snap with this command, then run packaging/install again:" \
            "  snap remove certbot"
        ;;
    esac
}

install_programs() {
    build_dir=$(mktemp -d)
    trap 'rm -rf "$build_dir"' EXIT
    case $certbot in
    debian) install_package ;;
    snap) install_venv /opt/freens freens-acme lego-freens lego-renew ;;
    venv) install_venv /opt/certbot certbot freens-acme lego-freens lego-renew ;;
    esac
}

install_package() {
    chmod 755 "$build_dir" # apt reads the package as an unprivileged user.
    apt-get -qq update || true # One broken apt source should not stop the installation.
    packaging/build-deb "$build_dir"
    record package $package
    DEBIAN_FRONTEND=noninteractive apt-get -qq install --reinstall --no-install-recommends "$build_dir"/*.deb
    # These commands are left over if the host used the snap or /opt/certbot before.
    for name in freens-acme lego-freens lego-renew freens-report; do
        uninstall_path /usr/local/bin/$name
    done
    bin_dir=/usr/bin
}

# Usage: install_venv DIRECTORY COMMAND...
# Installs certbot-dns-freens into the virtual environment in DIRECTORY, which is created if needed,
# and adds a symlink in /usr/local/bin for each COMMAND.
install_venv() {
    venv=$1
    shift
    [ -e "$venv" ] || record folder "$venv"
    has_working_pip "$venv" || make_venv
    # Upgrade certbot only if this script created the virtual environment.
    [ -z "$(recorded "$venv")" ] || pip_install --upgrade certbot
    # Build from a copy, because pip would leave files owned by root in the clone.
    cp -R LICENSE README.md pyproject.toml setup.cfg certbot_dns_freens lego_exec "$build_dir"
    pip_install "$build_dir"
    restore_packages
    for name; do
        link_command "$name"
    done
    install_file packaging/freens-report /usr/local/bin/freens-report 755
    bin_dir=$venv/bin
}

has_working_pip() { "$1/bin/python" -m pip --version >/dev/null 2>&1; }
pip_install() { "$venv/bin/python" -m pip install --quiet "$@"; }

# Creates the virtual environment $venv, or repairs it after an upgrade has removed its version of
# Python. The packages for the old Python stay in lib/ until restore_packages has reinstalled them.
make_venv() {
    python3 -c 'import ensurepip' 2>/dev/null || packaging/apt-install python3-venv
    rm -f "$venv"/bin/python*
    python3 -m venv "$venv"
}

# Reinstalls the packages, such as certbot plugins, that the user installed in $venv under an
# earlier version of Python.
restore_packages() {
    current=$("$venv/bin/python" -c 'import sys; print("python%d.%d" % sys.version_info[:2])')
    for old in "$venv"/lib/python3.*; do
        [ "${old##*/}" != "$current" ] || continue
        is_restored=true
        for info in "$old"/site-packages/*.dist-info; do
            restore_package "$info" || is_restored=false
        done
        $is_restored || continue # Keep the old directory, so that the next run tries again.
        if [ -n "$(recorded "$venv")" ]; then
            rm -rf "$old"
        else
            mv "$old" "$venv/lib/former-${old##*/}"
        fi
    done
}

# Usage: restore_package DIST_INFO_DIRECTORY
# Reinstalls one package if the user had asked for it by name. Warns and fails if that is not possible.
restore_package() {
    name=$(basename "$1" | cut -d - -f 1)
    # pip installs cheroot through the "relay" extra, so cheroot is not marked as REQUESTED.
    [ -e "$1/REQUESTED" ] || [ "$name" = cheroot ] || return 0
    [ "$name" != setuptools ] || return 0 # venv installed setuptools, not the user.
    ! "$venv/bin/python" -m pip show --quiet "$name" 2>/dev/null || return 0
    # If the package came from a URL or a directory, do not install it by name. The package index
    # may have an unrelated package with the same name.
    if [ -e "$1/direct_url.json" ] || ! pip_install "$name"; then
        echo "Warning: the package $name was installed for an earlier version of Python, and could not be"
        echo "reinstalled automatically. Install $name again with $venv/bin/pip."
        return 1
    fi
}

# Usage: link_command NAME
# Creates the symlink /usr/local/bin/NAME, which points into $venv, so that timers and cron jobs can
# find the command. An existing file is replaced only if it is a broken symlink, or a symlink into
# one of the installer's virtual environments.
link_command() {
    link=/usr/local/bin/$1
    if [ "$1" = certbot ] && find_on_scheduler_path certbot >/dev/null; then
        return 0
    fi
    if [ ! -e "$link" ] || is_symlink_into_venv "$link"; then
        ln -sf "$venv/bin/$1" "$link"
        record link "$link"
    fi
}

# Prints the path of the program that a timer or cron job would run for the given command name.
find_on_scheduler_path() { env PATH="$scheduler_path" /bin/sh -c "command -v $1"; }

is_symlink_into_venv() {
    case $(readlink "$1") in
    /opt/certbot/bin/* | /opt/freens/bin/*) return 0 ;;
    *) return 1 ;;
    esac
}

# Removes the Debian package, and uninstalls certbot-dns-freens from a virtual environment that the
# user created. If the installer created the virtual environment, remove_files deletes all of it.
remove_programs() {
    [ -z "$(recorded $package)" ] || dpkg --remove $package >/dev/null
    for venv in /opt/certbot /opt/freens; do
        if [ -z "$(recorded $venv)" ] && has_working_pip $venv; then
            $venv/bin/python -m pip uninstall --quiet --yes certbot-dns-freens
        fi
    done
}
