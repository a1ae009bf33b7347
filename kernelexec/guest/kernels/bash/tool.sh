#!/usr/bin/bash
# Calls the host's tool that this file is linked as, with one JSON object, and prints the JSON result.
if (($# > 1)); then
    echo "usage: ${0##*/} '{\"name\": \"value\"}'" >&2
    exit 2
fi
arguments=${1:-"{}"}
exec 3<>"/dev/tcp/127.0.0.1/$KERNELEXEC_TOOL_PORT"
printf '%s %s\n' "${0##*/}" "${arguments//$'\n'/ }" >&3
answer=$(/usr/bin/head -n 1 <&3)
if [[ $answer == "ok "* ]]; then
    printf '%s\n' "${answer:3}"
else
    printf '%s\n' "${answer:6}" >&2
    exit 1
fi
