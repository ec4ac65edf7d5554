# The list of what the installer has made, by which it tells its own files from the owner's.

# Each line is a file's checksum, or the word folder, link, package or enabled, and then a path.
manifest=/var/lib/freens/installed

checksum() { sha256sum <"$1" | cut -d ' ' -f 1; }
recorded() { [ ! -f $manifest ] || sed -n "s| $1\$||p" $manifest | tail -n 1; }
record() { [ "$(recorded "$2")" = "$1" ] || echo "$1 $2" >>$manifest; }
recorded_paths() { cut -d ' ' -f 2 $manifest | sort -u; }
is_edited() { [ -e "$1" ] && [ "$(checksum "$1")" != "$(recorded "$1")" ]; }

# put SOURCE TARGET MODE. Deleting a file that we installed counts as editing it.
put() {
    if [ ! -e "$2" ] && [ -z "$(recorded "$2")" ]; then
        install -D -m "$3" "$1" "$2"
    elif [ ! -e "$2" ]; then
        echo "Left $2 out, since it was deleted. To get it back, run:"
        echo "  install -D -m $3 $1 $2"
        return
    elif ! is_edited "$2"; then
        cmp -s "$1" "$2" || cat "$1" >"$2"
    elif ! cmp -s "$1" "$2"; then
        [ "$(recorded "$2")" = "$(checksum "$1")" ] || echo "Kept your $2. Ours is $1."
        return
    fi
    record "$(checksum "$1")" "$2"
}

# Removes what we made at a path, unless it has been edited, and strikes it from the list.
take_back() {
    case $(recorded "$1") in
    "") return 0 ;;
    folder) rm -rf "$1" ;;
    link) ! is_our_link "$1" || rm "$1" ;;
    package | enabled) ;;
    *)
        if is_edited "$1"; then
            echo "Kept $1, which has been edited."
        else
            rm -f "$1"
        fi
        ;;
    esac
    sed -i "\\| $1\$|d" $manifest
}

remove_files() {
    for path in $(recorded_paths); do
        take_back "$path"
    done
    rm $manifest
}
