# Read by the shell before any cell.
unset BASH_ENV

# In a signal's trap, Bash has forgotten the line that it was on, but not the command.
__kernel_on_interrupt='{ builtin printf "%s" "$BASH_COMMAND" >|"$__kernel_stopped"; builtin exit 130; } 2>/dev/null'
trap "$__kernel_on_interrupt" INT

# `grep -r`, `find` and `tar` would take the cell's file for one of the user's. So before the cell's first
# command, when the shell has the file open, its name is removed. -T takes the trap into subshells. Asking the
# kernel is quicker than starting `rm`, but a subshell may outlast the cell, and would get no answer.
__kernel_on_first_command='{ if [[ ${BASH_SOURCE[0]-} == "$0" ]]; then
    if ((BASHPID == $$)); then builtin echo opened >&"$__kernel_reports"; builtin read -ru "$__kernel_answers" _
    else /usr/bin/rm -f -- "$0" || builtin :; fi
    builtin set +T; builtin trap - DEBUG
fi; } 2>/dev/null'
__kernel_hide_cell='builtin set -T; builtin trap "$__kernel_on_first_command" DEBUG'
