# Sets up a systemd timer or a cron job for each of certbot-freens, lego-freens and freens-status,
# and checks whether these jobs will really run.

unit_dir=/etc/systemd/system
snap_drop_in=$unit_dir/snap.certbot.renew.service.d/freens.conf

has_systemd() { [ -d /run/systemd/system ]; }

# Succeeds if the given job should run from cron. A host that was set up with cron keeps using
# cron, even if it has systemd.
uses_cron() { ! has_systemd || [ -e "/etc/cron.d/$1" ] || [ -e /etc/cron.d/certbot-freens ]; }

refuse_host_without_scheduler() {
    ! has_systemd || return 0
    cron=$(command -v cron || command -v crond) ||
        fail "Certificates cannot be renewed automatically, because this host has neither systemd nor cron." \
            "Install cron, then run packaging/install again."
    ! grep -qs BusyBox "$cron" ||
        fail "Certificates cannot be renewed automatically, because BusyBox's crond does not read /etc/cron.d." \
            "Install cronie and coreutils, then run packaging/install again."
    timeout --verbose 10 true 2>/dev/null ||
        fail "The cron jobs that renew certificates need the GNU version of the timeout command." \
            "Install coreutils, then run packaging/install again."
}

# Usage: schedule JOB
# Installs the cron file for JOB, or installs and enables its systemd timer.
schedule() {
    if uses_cron "$1"; then
        install_file "packaging/cron/$1" "/etc/cron.d/$1" 644
        return
    fi
    if [ "$certbot" = debian ]; then
        timer=/lib/systemd/system/$1.timer
        was_installed=$(recorded "$timer")
        record enabled "$timer"
    else
        was_installed=$(recorded "$unit_dir/$1.timer")
        install_file "packaging/systemd/$1.service" "$unit_dir/$1.service" 644
        install_file "packaging/systemd/$1.timer" "$unit_dir/$1.timer" 644
        install_mail_unit
    fi
    systemctl daemon-reload
    # Enable the timer only when it is first installed, so that a timer the user has disabled stays off.
    [ -n "$was_installed" ] || systemctl enable --quiet --now "$1.timer" || true
}

install_mail_unit() {
    install_file packaging/systemd/freens-mail@.service /usr/local/lib/systemd/system/freens-mail@.service 644
}

# Sets up automatic renewal for certbot, with failures reported to /etc/freens/notify.
# Debian's certbot and the snap have their own timers, so they need only a systemd drop-in. The
# drop-in for Debian's certbot is part of the python3-certbot-dns-freens package.
schedule_certbot() {
    if [ "$certbot" = venv ]; then
        schedule certbot-freens
        return
    fi
    remove_certbot_freens_job
    if [ "$certbot" = snap ] && has_systemd; then
        install_file packaging/systemd/certbot-drop-in.conf $snap_drop_in 644
        install_mail_unit
    fi
    ! has_systemd || systemctl daemon-reload
}

# Removes the certbot-freens timer or cron job, unless the user has edited it. That job runs the
# certbot in /opt/certbot, which is gone once the host has switched to Debian's certbot or the snap.
remove_certbot_freens_job() {
    is_edited /etc/cron.d/certbot-freens || uninstall_path /etc/cron.d/certbot-freens
    [ -n "$(recorded $unit_dir/certbot-freens.service)" ] || return 0
    ! is_edited $unit_dir/certbot-freens.service || return 0
    ! has_systemd || systemctl disable --quiet --now certbot-freens.timer || true
    uninstall_path $unit_dir/certbot-freens.timer
    uninstall_path $unit_dir/certbot-freens.service
}

disable_timers() {
    has_systemd || return 0
    for path in $(recorded_paths | grep '\.timer$'); do
        systemctl disable --quiet --now "${path##*/}" || true
    done
}

# Prints the timer or the cron file that runs the given job. Fails if there is none.
find_schedule() {
    if has_systemd && is_timer_enabled "$1"; then
        echo "$1.timer"
    elif [ "$1" = certbot ] && has_systemd; then
        return 1 # Debian's cron job for certbot does nothing when systemd is running.
    else
        grep -ls '^[[:space:]]*[0-9*@]' "/etc/cron.d/$1"
    fi
}

is_timer_enabled() {
    systemctl is-enabled --quiet "$1.timer" 2>/dev/null && systemctl is-active --quiet "$1.timer" &&
        [ "$(systemctl show --value --property LoadState "$1.service")" = loaded ]
}

is_cron_running() { grep -qsx -e cron -e crond /proc/[0-9]*/comm; }

# Prints the commands that restore and enable the timer or cron job for the given job.
print_enable_commands() {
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
            [ "$certbot" = debian ] || [ -f "$unit_dir/$unit" ] ||
                echo "install -m 644 packaging/systemd/$unit $unit_dir/"
        done
        echo "systemctl daemon-reload && systemctl enable --now $1.timer"
    fi
}
