# Prints the next steps and the summary at the end of an installation. The summary describes the
# state that is found on the host, not the state that the installer tried to set up.

print_next_steps() {
    installed=$("$bin_dir/freens-acme" --version)
    echo "Installed $installed."
    ! grep -qx 'dns_freens_api_key = *' "$credentials" || echo "Enter your FreeNS API key in $credentials."
    if [ "$certbot" = snap ]; then
        manual_hook='/opt/freens/bin/freens-acme certbot-hook'
        echo "The certbot snap cannot load the dns-freens plugin. To get a certificate, use manual hooks instead:"
        echo "  certbot certonly --manual --preferred-challenges dns \\"
        echo "    --manual-auth-hook '$manual_hook auth' \\"
        echo "    --manual-cleanup-hook '$manual_hook cleanup' \\"
        echo "    -d example.com -d '*.example.com'"
    else
        echo "To get a certificate, run:"
        echo "  certbot certonly --authenticator dns-freens -d example.com -d '*.example.com'"
    fi
    [ -z "$(certbot_renewal_files)$(lego_config_files)" ] ||
        echo "To check your existing certificates, run: freens-acme status"
    [ ! -e /etc/freens/lego.conf ] || [ -n "$(lego_config_files)" ] ||
        echo "To get a certificate with lego, set EMAIL and DOMAINS in /etc/freens/lego.conf, then run: lego-renew"
    echo
}

# Prints which timer or cron job renews the certificates, and where alerts are sent.
# Fails if certbot or lego is in use but has no timer or cron job, or if check_programs or
# check_snap fails. If cron is not running, only prints a warning.
print_summary() {
    status=0
    case $certbot in
    venv) renewal="certbot-freens" ;;
    debian) renewal=certbot ;;
    snap) renewal=snap.certbot.renew ;;
    esac
    if ! print_schedule "$renewal" "renews certbot's certificates"; then
        # This is not an error on a host whose certificates all come from lego.
        [ -z "$(certbot_renewal_files)" ] && [ -n "$(lego_config_files)" ] || status=1
    fi
    if [ -e /etc/freens/lego.conf ] || [ -n "$(lego_config_files)" ]; then
        print_schedule lego-freens "renews lego's certificates" || [ -z "$(lego_config_files)" ] || status=1
    fi
    print_schedule freens-status "checks the certificates daily" || true
    check_programs || status=1
    check_snap || status=1
    print_alert_channels
    return $status
}

# Warns and fails if the timers or cron jobs would run a different freens-acme or lego-renew from
# the copy that was just installed.
check_programs() {
    all_match=true
    for name in freens-acme lego-renew; do
        found=$(find_on_scheduler_path $name) || found=/usr/local/bin/$name
        [ "$(realpath -m "$found")" != "$(realpath "$bin_dir/$name")" ] || continue
        echo "Warning: the timers or cron jobs would run $found instead of the newly installed"
        echo "$bin_dir/$name. To fix this, run:"
        echo "  ln -sf $bin_dir/$name $found"
        all_match=false
    done
    $all_match
}

# Warns and fails if certbot is a snap and some certificates still need the dns-freens plugin.
check_snap() {
    [ "$certbot" = snap ] && [ -n "$(certbot_renewal_files '^authenticator.*dns-freens')" ] || return 0
    echo "Warning: the certbot snap cannot renew certificates that use the dns-freens plugin."
    echo "Switch those certificates from the plugin to the hook script (certbot --manual-auth-hook)."
    echo "To see the exact commands, run: freens-acme status"
    return 1
}

# Usage: print_schedule JOB PURPOSE
# Prints which timer or cron file runs JOB. If there is none, prints how to enable one, and fails.
# PURPOSE completes the sentence, for example "renews lego's certificates".
print_schedule() {
    if ! found=$(find_schedule "$1"); then
        echo "Warning: no timer or cron job $2. To fix this, run the following in $PWD:"
        print_enable_commands "$1" | sed 's/^/  /'
        return 1
    fi
    if [ "$found" = "$1.timer" ] || is_cron_running; then
        echo "$found $2."
    else
        echo "Warning: cron is not running. Start cron, because $found is the job that $2."
    fi
    if [ "$found" = /etc/cron.d/certbot ]; then
        echo "  Note: if a renewal by this cron job fails, you are not alerted at once."
        echo "  The alert comes later, from the daily certificate check."
    fi
}

# Prints how the user will be alerted when a job fails.
print_alert_channels() {
    if [ ! -x /etc/freens/notify ]; then
        echo "Warning: /etc/freens/notify is missing or is not executable, so alerts can be sent only by mail."
    elif is_edited /etc/freens/notify; then
        echo "Alerts are passed to your existing /etc/freens/notify, which differs from the version in this release."
        return
    elif grep -qs '^session.*pam_motd' /etc/pam.d/*; then
        echo "Alerts are passed to /etc/freens/notify, which shows a notice when you next log in."
    else
        echo "Alerts are passed to /etc/freens/notify, which writes a notice to /etc/motd.d."
        echo "However, you will not see the notice when you log in, because this host does not use pam_motd."
    fi
    if mailer=$(command -v sendmail); then
        echo "Alerts are mailed with $mailer, to root by default. Check that this mail reaches you."
    else
        echo "Warning: this host has no sendmail command, so alerts cannot be sent by mail. Install a mail"
        echo "program such as msmtp-mta, or enable Telegram or a webhook in /etc/freens/notify."
    fi
}

# Prints certbot's renewal configuration files. With a pattern, prints only the files that match it.
certbot_renewal_files() { grep -ls "${1-}" /etc/letsencrypt/renewal/*.conf || true; }

# Prints the lego config files that are in use. Only the Python code can recognize the blank sample.
# The code comes from this clone, because --remove may run while another release is installed.
lego_config_files() {
    script='import sys; sys.path.insert(0, ".")
from lego_exec.renew.conf import default_config_files
for path in default_config_files(): print(path)'
    for python in /opt/certbot/bin/python /opt/freens/bin/python /usr/bin/python3; do
        ! $python -I -B -c "$script" 2>/dev/null || break
    done
}

# Prints the certificates that will no longer be renewed once certbot-dns-freens is removed.
dependent_certificates() {
    pattern='^authenticator.*dns-freens\|^manual_auth_hook.*certbot-hook'
    # The certbot-freens job renews all of certbot's certificates, whichever plugin they use.
    ! grep -q certbot-freens "$manifest" || pattern=
    certbot_renewal_files "$pattern" | sed 's|.*/\(.*\)\.conf$|  \1|'
    lego_config_files | sed 's/^/  the lego certificate configured in /'
}
