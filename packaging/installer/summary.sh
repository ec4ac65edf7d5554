# The installer's last lines. They claim only what it has seen.

print_next_steps() {
    echo "Installed $installed."
    ! grep -qx 'dns_freens_api_key = *' "$key" || echo "Enter your FreeNS API key in $key."
    if [ "$certbot" = snap ]; then
        hook='/opt/freens/bin/freens-acme certbot-hook'
        echo "The snap cannot load our plugin, so get a certificate with our hooks:"
        echo "  certbot certonly --manual --preferred-challenges dns \\"
        echo "    --manual-auth-hook '$hook auth' \\"
        echo "    --manual-cleanup-hook '$hook cleanup' \\"
        echo "    -d example.com -d '*.example.com'"
    else
        echo "To get a certificate, run:"
        echo "  certbot certonly --authenticator dns-freens -d example.com -d '*.example.com'"
    fi
    [ -z "$(certbot_files)$(lego_files)" ] || echo "To check those that you have, run: freens-acme status"
    ! grep -qs '^DOMAINS=""' /etc/freens/lego.conf ||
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
    print_channels
    return $status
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
    case $1 in
    *freens*) calls_notify "$1" || echo "  Your version of it does not call notify, so it can only mail." ;;
    *) echo "  It does not call notify, so it is the daily check that warns of a failed renewal." ;;
    esac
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
lego_files() { grep -lsE "^[^#]*DOMAINS=[\"']?[^\"' ]" /etc/freens/lego*.conf || true; }

# Prints the certificates that will stop renewing without what we have installed.
stranded_certificates() {
    pattern='^authenticator.*dns-freens\|^manual_auth_hook.*certbot-hook'
    ! grep -q certbot-freens "$manifest" || pattern= # our schedule renews the others too
    certbot_files "$pattern" | sed 's|.*/\(.*\)\.conf$|  \1|'
    lego_files | sed 's/^/  the one in /'
}
