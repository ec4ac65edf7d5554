# The installer's last lines. They claim only what it has seen.

print_next_steps() {
    installed=$("$programs/freens-acme" --version)
    echo "Installed $installed."
    ! grep -qx 'dns_freens_api_key = *' "$key" || echo "Enter your FreeNS API key in $key."
    if [ "$certbot" = snap ]; then
        manual_hook='/opt/freens/bin/freens-acme certbot-hook'
        echo "The snap cannot load our plugin, so get a certificate with our hooks:"
        echo "  certbot certonly --manual --preferred-challenges dns \\"
        echo "    --manual-auth-hook '$manual_hook auth' \\"
        echo "    --manual-cleanup-hook '$manual_hook cleanup' \\"
        echo "    -d example.com -d '*.example.com'"
    else
        echo "To get a certificate, run:"
        echo "  certbot certonly --authenticator dns-freens -d example.com -d '*.example.com'"
    fi
    [ -z "$(certbot_files)$(lego_files)" ] || echo "To check those that you have, run: freens-acme status"
    [ ! -e /etc/freens/lego.conf ] || [ -n "$(lego_files)" ] ||
        echo "For lego, fill in /etc/freens/lego.conf, and run: lego-renew"
    echo
}

# Says what renews and who is told. Fails if a client that is in use has no schedule.
print_summary() {
    status=0
    case $certbot in
    venv) renewal="certbot-freens" ;;
    debian) renewal=certbot ;;
    snap) renewal=snap.certbot.renew ;;
    esac
    if ! print_schedule "$renewal" "renews certbot's certificates"; then
        # A host that has only lego's certificates can do without it.
        [ -z "$(certbot_files)" ] && [ -n "$(lego_files)" ] || status=1
    fi
    if [ -e /etc/freens/lego.conf ] || [ -n "$(lego_files)" ]; then
        print_schedule lego-freens "renews lego's certificates" || [ -z "$(lego_files)" ] || status=1
    fi
    print_schedule freens-status "checks the certificates daily" || true
    check_programs || status=1
    check_snap || status=1
    print_channels
    return $status
}

# Fails if a schedule would find another program of the same name first.
check_programs() {
    are_ours=true
    for name in freens-acme lego-renew; do
        found=$(scheduled_program $name) || found=/usr/local/bin/$name
        [ "$(realpath -m "$found")" != "$(realpath "$programs/$name")" ] || continue
        echo "Warning: the schedules would run $found, and not the one just installed. To mend that, run:"
        echo "  ln -sf $programs/$name $found"
        are_ours=false
    done
    $are_ours
}

check_snap() {
    [ "$certbot" = snap ] && [ -n "$(certbot_files '^authenticator.*dns-freens')" ] || return 0
    echo "Warning: the snap cannot renew the certificates that use our plugin. For the command that"
    echo "moves each to our hooks, run: freens-acme status"
    return 1
}

# print_schedule JOB PURPOSE
print_schedule() {
    if ! found=$(schedule_of "$1"); then
        echo "Warning: nothing $2. To mend that, run this in $PWD:"
        revival_of "$1" | sed 's/^/  /'
        return 1
    fi
    if [ "$found" = "$1.timer" ] || is_cron_running; then
        echo "$found $2."
    else
        echo "Warning: cron is not running. Only once it is, $found $2."
    fi
    [ "$found" != /etc/cron.d/certbot ] ||
        echo "  It does not call notify, so it is the daily check that warns of a failed renewal."
}

print_channels() {
    if [ ! -x /etc/freens/notify ]; then
        echo "Warning: /etc/freens/notify cannot be run, so a warning can only be mailed."
    elif is_edited /etc/freens/notify; then
        echo "A warning goes to your own /etc/freens/notify."
        return
    elif grep -qs '^session.*pam_motd' /etc/pam.d/*; then
        echo "A warning goes to /etc/freens/notify, which leaves a line for the next login."
    else
        echo "A warning goes to /etc/freens/notify. Logins here do not show its line in /etc/motd.d."
    fi
    if mailer=$(command -v sendmail); then
        echo "It is also mailed with $mailer. Check that such mail reaches you."
    else
        echo "Warning: this host has no mailer, so no mail is sent. Install one, or turn on"
        echo "Telegram or a webhook in /etc/freens/notify."
    fi
}

certbot_files() { grep -ls "${1-}" /etc/letsencrypt/renewal/*.conf || true; }

# Prints the lego config files that are in use. Only the Python code can recognize the blank sample.
# The code comes from this clone, because --remove may run while another release is installed.
lego_files() {
    script='import sys; sys.path.insert(0, ".")
from lego_exec.renew.conf import default_config_files
for path in default_config_files(): print(path)'
    for python in /opt/certbot/bin/python /opt/freens/bin/python /usr/bin/python3; do
        ! $python -I -B -c "$script" 2>/dev/null || break
    done
}

# Prints the certificates that will stop renewing without what we have installed.
stranded_certificates() {
    pattern='^authenticator.*dns-freens\|^manual_auth_hook.*certbot-hook'
    ! grep -q certbot-freens "$manifest" || pattern= # our schedule renews the others too
    certbot_files "$pattern" | sed 's|.*/\(.*\)\.conf$|  \1|'
    lego_files | sed 's/^/  the one in /'
}
