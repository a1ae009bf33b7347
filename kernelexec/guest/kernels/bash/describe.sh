# Lists the shell's state for a snapshot, from a subshell. An item is its kind, its name and its text, each
# ended by a NUL. The text is the code that sets it again. The items come in the order in which that can run.

__kernel_item() {
    builtin printf '%s\0%s\0' "$1" "$2"
    "${@:3}"
    builtin printf '\0'
}

__kernel_enter_folders() {
    local __kernel_index
    builtin printf 'builtin cd -- %q' "$PWD"
    for ((__kernel_index = ${#DIRSTACK[@]} - 1; __kernel_index > 0; __kernel_index--)); do
        builtin printf ' && builtin pushd -n -- %q >/dev/null' "${DIRSTACK[__kernel_index]}"
    done
}

__kernel_options=$(builtin shopt -p; builtin shopt -po noclobber noglob allexport; builtin umask -p)
builtin set -f +a
builtin shopt -u nocasematch expand_aliases
IFS=$'\n'
__kernel_item setting 'the working directory' __kernel_enter_folders
for __kernel_name in $(builtin compgen -e); do
    __kernel_item exported "$__kernel_name" builtin printf %s "${!__kernel_name}"
done
for __kernel_name in $(__kernel_variables); do
    __kernel_item variable "$__kernel_name" builtin declare -p "$__kernel_name"
done
__kernel_item setting 'extended patterns' builtin echo 'builtin shopt -s extglob' # A function may have one.
for __kernel_name in $(builtin compgen -A function); do
    __kernel_item function "$__kernel_name" builtin declare -pf -- "$__kernel_name"
done
__kernel_item setting "the shell's options" builtin echo "$__kernel_options"
for __kernel_name in $(builtin compgen -a); do
    __kernel_item alias "$__kernel_name" builtin alias -- "$__kernel_name"
done
__kernel_item end '' builtin :
