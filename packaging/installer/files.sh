# Installs and removes files without overwriting the user's changes.
#
# The manifest lists everything that the installer has created. Each line holds a file's SHA-256
# checksum, or one of the words "folder", "link", "package" and "enabled", followed by a path or a
# package name. If a path appears more than once, its last line counts. For example:
#
#     folder /opt/certbot
#     link /usr/local/bin/freens-acme
#     9f86d081...0f00a08 /etc/freens/notify
#
# A file counts as edited when its checksum differs from the checksum in the manifest. A file that
# is not in the manifest also counts as edited.

manifest=/var/lib/freens/installed

checksum() { sha256sum <"$1" | cut -d ' ' -f 1; }
recorded() { [ ! -f $manifest ] || sed -n "s| $1\$||p" $manifest | tail -n 1; }
record() { [ "$(recorded "$2")" = "$1" ] || echo "$1 $2" >>$manifest; }
recorded_paths() { cut -d ' ' -f 2 $manifest | sort -u; }
is_edited() { [ -e "$1" ] && [ "$(checksum "$1")" != "$(recorded "$1")" ]; }

# Usage: install_file SOURCE TARGET MODE
# Installs or upgrades TARGET, unless the user has edited or deleted it.
install_file() {
    if [ ! -e "$2" ] && [ -z "$(recorded "$2")" ]; then
        install -D -m "$3" "$1" "$2"
    elif [ ! -e "$2" ]; then
        echo "Did not reinstall $2, because you seem to have deleted it on purpose."
        echo "To restore the file, run this command in $PWD:"
        echo "  install -D -m $3 $1 $2"
        return
    elif ! is_edited "$2"; then
        cmp -s "$1" "$2" || cat "$1" >"$2"
    elif ! cmp -s "$1" "$2"; then
        # Stay quiet if this release has not changed the file.
        [ "$(recorded "$2")" = "$(checksum "$1")" ] ||
            echo "Kept your $2 instead of replacing it. To see the new version, open $(realpath "$1")."
        return
    fi
    record "$(checksum "$1")" "$2"
}

# Usage: uninstall_path PATH
# Deletes the file, symlink or directory that the installer created at PATH, and removes PATH from
# the manifest. A file that the user has edited is not deleted.
uninstall_path() {
    case $(recorded "$1") in
    "") return 0 ;;
    folder) rm -rf "$1" ;;
    link) ! is_symlink_into_venv "$1" || rm "$1" ;;
    package | enabled) ;;
    *)
        if is_edited "$1"; then
            echo "Did not remove $1, because the file has been edited."
        else
            rm -f "$1"
        fi
        ;;
    esac
    sed -i "\\| $1\$|d" $manifest
}

remove_files() {
    for path in $(recorded_paths); do
        uninstall_path "$path"
    done
    rm $manifest
}
