# Read after prelude.sh, by a shell that has to outlast its cell.

# What a script sets up for its own run lasts for one cell.
__kernel_done() {
    set +euvxT +o pipefail
    if [[ $__kernel_has_exit_trap ]]; then
        exec >&"$__kernel_out" 2>&"$__kernel_err"
        builtin exit "$__kernel_status"
    fi
    IFS=$' \t\n' OPTIND=1
    builtin trap "$__kernel_on_interrupt" INT
    builtin printf '%s\n' "$__kernel_status" >&"$__kernel_reports"
}

# The names of the variables that are not the shell's own, a line each.
__kernel_variables() {
    local __kernel_name IFS=$'\n'
    for __kernel_name in $(builtin compgen -v); do
        case $__kernel_name in
        BASH | BASHOPTS | BASHPID | BASH_ALIASES | BASH_ARG[CV] | BASH_ARGV0 | BASH_CMDS | BASH_COMMAND) ;;
        BASH_ENV | BASH_EXECUTION_STRING | BASH_LINENO | BASH_LOADABLES_PATH | BASH_MONOSECONDS | BASH_REMATCH) ;;
        BASH_SOURCE | BASH_SUBSHELL | BASH_TRAPSIG | BASH_VERSINFO | BASH_VERSION | BASH_XTRACEFD) ;;
        __kernel_* | _ | IFS | FUNCNAME | LINENO | PIPESTATUS | DIRSTACK | GROUPS | HISTCMD) ;;
        RANDOM | SRANDOM | EPOCH* | EUID | UID | PPID | SHELLOPTS | COMP_WORDBREAKS | OPTIND) ;;
        *) builtin echo "$__kernel_name" ;;
        esac
    done
}

# `exit`, `set -e` and an interrupt all end the shell. It then writes its state down for the next one.
__kernel_save() {
    builtin trap - ERR DEBUG RETURN
    local __kernel_name IFS=$'\n'
    # Unset from a deeper function, a local of the one that failed gives way to the global beneath it.
    for __kernel_name in $__kernel_locals; do
        [[ $__kernel_name =~ ^declare\ -[a-zA-Z-]+\ ([A-Za-z_0-9]+) ]] && unset -v "${BASH_REMATCH[1]}"
    done
    {
        builtin printf 'builtin cd -- %q\n' "$PWD"
        builtin shopt -p
        builtin umask -p
        builtin declare -f
        for __kernel_name in $(__kernel_variables); do builtin declare -p "$__kernel_name"; done
        builtin alias -p # Last, or they would be expanded in the functions a second time.
    } >|"$__kernel_state"
}

__kernel_keep_state() {
    shopt -s expand_aliases # As at a prompt, which is what a session is like.
    __kernel_on_exit='{ __kernel_status=$?; \set +euvx +o pipefail; __kernel_locals=$(local -p); __kernel_save; } 2>/dev/null'
    builtin trap "$__kernel_on_exit" EXIT
    # A cell's own EXIT trap must not take the place of that one.
    trap() {
        builtin trap "$@" || return
        ((BASHPID == $$)) || return 0
        if [[ $(builtin trap -p INT) != *__kernel_stopped* ]]; then
            builtin echo trapped >&"$__kernel_reports"
            builtin read -ru "$__kernel_answers" _
        fi
        local __kernel_trap
        __kernel_trap=$(builtin trap -p EXIT)
        [[ $__kernel_trap == *__kernel_save* ]] && return
        eval "set -- $__kernel_trap"
        __kernel_has_exit_trap=${3-}
        builtin trap "$__kernel_on_exit; (exit \$__kernel_status); ${3-}" EXIT
    }
}
