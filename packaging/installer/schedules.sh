# Scheduling our jobs, with systemd or with cron, and seeing whether a schedule will run.

units=/etc/systemd/system
snaps_drop_in=$units/snap.certbot.renew.service.d/freens.conf

has_systemd() { [ -d /run/systemd/system ]; }

# A host that has been set up with cron stays with it.
uses_cron() { ! has_systemd || [ -e "/etc/cron.d/$1" ] || [ -e /etc/cron.d/certbot-freens ]; }

refuse_host_without_scheduler() {
    ! has_systemd || return 0
    cron=$(command -v cron || command -v crond) ||
        fail "Nothing would renew the certificates. Install cron, and run this again."
    ! grep -qs BusyBox "$cron" ||
        fail "Nothing would renew the certificates: BusyBox's crond does not read /etc/cron.d." \
            "Install cronie and coreutils, and run this again."
    timeout --verbose 10 true 2>/dev/null ||
        fail "Our cron entries need GNU timeout. Install coreutils, and run this again."
}

schedule() {
    if uses_cron "$1"; then
        put "packaging/cron/$1" "/etc/cron.d/$1" 644
        return
    fi
    if [ "$certbot" = debian ]; then
        timer=/lib/systemd/system/$1.timer
        known=$(recorded "$timer")
        record enabled "$timer"
    else
        known=$(recorded "$units/$1.timer")
        put "packaging/systemd/$1.service" "$units/$1.service" 644
        put "packaging/systemd/$1.timer" "$units/$1.timer" 644
        put_mail_unit
    fi
    systemctl daemon-reload
    # Only the first time, so that a timer stays off once its owner has turned it off.
    [ -n "$known" ] || systemctl enable --quiet --now "$1.timer" || true
}

put_mail_unit() {
    put packaging/systemd/freens-mail@.service /usr/local/lib/systemd/system/freens-mail@.service 644
}

# Makes certbot's renewals run, and report to notify. Our package has the drop-in for Debian's.
schedule_certbot() {
    if [ "$certbot" = venv ]; then
        schedule certbot-freens
        return
    fi
    retire_our_renewal
    if [ "$certbot" = snap ] && has_systemd; then
        put packaging/systemd/certbot-drop-in.conf $snaps_drop_in 644
        put_mail_unit
    fi
    ! has_systemd || systemctl daemon-reload
}

# If the host has changed its certbot, our job would run the one that has gone.
retire_our_renewal() {
    is_edited /etc/cron.d/certbot-freens || take_back /etc/cron.d/certbot-freens
    [ -n "$(recorded $units/certbot-freens.service)" ] || return 0
    ! is_edited $units/certbot-freens.service || return 0
    ! has_systemd || systemctl disable --quiet --now certbot-freens.timer || true
    take_back $units/certbot-freens.timer
    take_back $units/certbot-freens.service
}

disable_timers() {
    has_systemd || return 0
    for path in $(recorded_paths | grep '\.timer$'); do
        systemctl disable --quiet --now "${path##*/}" || true
    done
}

# Prints the timer or the cron file that runs a job, or fails if there is none.
schedule_of() {
    if has_systemd && is_timer_on "$1"; then
        echo "$1.timer"
    elif [ "$1" = certbot ] && has_systemd; then
        return 1 # Debian's cron entry stands down under systemd
    else
        grep -ls '^[[:space:]]*[0-9*@]' "/etc/cron.d/$1"
    fi
}

is_timer_on() {
    systemctl is-enabled --quiet "$1.timer" 2>/dev/null && systemctl is-active --quiet "$1.timer" &&
        [ "$(systemctl show --value --property LoadState "$1.service")" = loaded ]
}

is_cron_running() { grep -qsx -e cron -e crond /proc/[0-9]*/comm; }

# Prints the commands that would make a job run again.
revival_of() {
    if [ "$1" = snap.certbot.renew ]; then
        echo "snap start --enable certbot.renew"
    elif [ "$1" = certbot ] && ! has_systemd; then
        echo "rm -f /etc/cron.d/certbot"
        echo "apt-get install --reinstall -o Dpkg::Options::=--force-confmiss certbot"
    elif [ "$1" != certbot ] && uses_cron "$1"; then
        echo "install -m 644 packaging/cron/$1 /etc/cron.d/"
    else
        echo "systemctl unmask $1.service $1.timer"
        for unit in "$1.service" "$1.timer"; do
            [ "$certbot" = debian ] || [ -f "$units/$unit" ] ||
                echo "install -m 644 packaging/systemd/$unit $units/"
        done
        echo "systemctl daemon-reload && systemctl enable --now $1.timer"
    fi
}
