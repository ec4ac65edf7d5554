# Which certbot the host has, and installing our programs to suit it.

package=python3-certbot-dns-freens

# Sets $certbot to debian, snap or venv. The last is the one in /opt/certbot, which we can install.
find_certbot() {
    certbot=
    [ ! -e /opt/certbot/bin/certbot ] || certbot=venv
    for folder in $(echo "$PATH" | tr : ' '); do
        [ -e "$folder/certbot" ] || continue
        kind=$(kind_of_certbot "$(realpath "$folder/certbot")")
        [ "$kind" != other ] ||
            fail "This host already has $folder/certbot, and two certbots would spoil each other's" \
                "renewals. Nothing was changed. See docs/install.md#another-certbot."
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
    problem="This host has two certbots, which would spoil each other's renewals. Nothing was changed."
    case $1 in
    *debian*)
        fail "$problem" "Take away Debian's with the command below, and run this again." \
            "Never use purge for it, now or later: that deletes every certificate." \
            "  apt-get remove certbot"
        ;;
    *) fail "$problem" "Take away the snap, and run this again:" "  snap remove certbot" ;;
    esac
}

install_programs() {
    built=$(mktemp -d)
    trap 'rm -rf "$built"' EXIT
    case $certbot in
    debian) install_package ;;
    snap) install_venv /opt/freens freens-acme lego-freens lego-renew ;;
    venv) install_venv /opt/certbot certbot freens-acme lego-freens lego-renew ;;
    esac
}

install_package() {
    chmod 755 "$built" # apt reads it as another user
    apt-get -qq update || true # as in apt-install
    packaging/build-deb "$built"
    record package $package
    DEBIAN_FRONTEND=noninteractive apt-get -qq install --reinstall --no-install-recommends "$built"/*.deb
    for name in freens-acme lego-freens lego-renew freens-report; do
        take_back /usr/local/bin/$name # from when the host had another certbot
    done
    programs=/usr/bin
}

# install_venv FOLDER COMMAND...
install_venv() {
    venv=$1
    shift
    [ -e "$venv" ] || record folder "$venv"
    has_working_pip "$venv" || make_venv
    # A certbot that was there before us is its owner's to upgrade.
    [ -z "$(recorded "$venv")" ] || pip_install --upgrade certbot
    # pip builds where the source is, and would leave root's files in the clone.
    cp -R LICENSE README.md pyproject.toml setup.cfg certbot_dns_freens lego_exec "$built"
    pip_install "$built"
    restore_packages
    for name; do
        link_command "$name"
    done
    put packaging/freens-report /usr/local/bin/freens-report 755
    programs=$venv/bin
}

has_working_pip() { "$1/bin/python" -m pip --version >/dev/null 2>&1; }
pip_install() { "$venv/bin/python" -m pip install --quiet "$@"; }

# This also mends an environment whose Python has gone. Its old packages stay in lib/ for now.
make_venv() {
    python3 -c 'import ensurepip' 2>/dev/null || packaging/apt-install python3-venv
    rm -f "$venv"/bin/python*
    python3 -m venv "$venv"
}

# Installs again what was asked for under an earlier Python, such as certbot's plugins.
restore_packages() {
    current=$("$venv/bin/python" -c 'import sys; print("python%d.%d" % sys.version_info[:2])')
    for old in "$venv"/lib/python3.*; do
        [ "${old##*/}" != "$current" ] || continue
        is_restored=true
        for info in "$old"/site-packages/*.dist-info; do
            restore_package "$info" || is_restored=false
        done
        $is_restored || continue # so that the next run tries again
        if [ -n "$(recorded "$venv")" ]; then
            rm -rf "$old"
        else
            mv "$old" "$venv/lib/former-${old##*/}"
        fi
    done
}

restore_package() {
    name=$(basename "$1" | cut -d - -f 1)
    # cheroot comes with our relay extra, so nobody asked for it by name.
    [ -e "$1/REQUESTED" ] || [ "$name" = cheroot ] || return 0
    [ "$name" != setuptools ] || return 0 # it came with the old environment
    ! "$venv/bin/python" -m pip show --quiet "$name" 2>/dev/null || return 0
    # Of one that came from a URL or a folder, the index may hold a stranger's namesake.
    if [ -e "$1/direct_url.json" ] || ! pip_install "$name"; then
        echo "Warning: $name was installed for the old Python. Install it again with $venv/bin/pip."
        return 1
    fi
}

# The schedules find a command in /usr/local/bin, whatever PATH this script was given.
link_command() {
    link=/usr/local/bin/$1
    if [ "$1" = certbot ] && scheduled_program certbot >/dev/null; then
        return 0
    fi
    if [ ! -e "$link" ] || is_our_link "$link"; then
        ln -sf "$venv/bin/$1" "$link"
        record link "$link"
    fi
}

scheduled_program() { env PATH="$usual_path" /bin/sh -c "command -v $1"; }

is_our_link() {
    case $(readlink "$1") in
    /opt/certbot/bin/* | /opt/freens/bin/*) return 0 ;;
    *) return 1 ;;
    esac
}

# An environment that we made goes with our files. From the owner's, only our package is taken.
remove_programs() {
    [ -z "$(recorded $package)" ] || dpkg --remove $package >/dev/null
    for venv in /opt/certbot /opt/freens; do
        if [ -z "$(recorded $venv)" ] && has_working_pip $venv; then
            $venv/bin/python -m pip uninstall --quiet --yes certbot-dns-freens
        fi
    done
}
