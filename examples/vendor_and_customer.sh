#!/usr/bin/env bash
# A builder, a broker and a customer on one machine, each with a home of its own.
# Needs semiopen with its broker extra on the PATH.
# Usage: vendor_and_customer.sh [MODEL [BROKER_PORT]]
set -euo pipefail
model=${1:-HuggingFaceTB/SmolLM2-135M-Instruct}
port=${2:-8750}
work=$(mktemp -d)
trap 'kill $(jobs -p) 2>/dev/null || true; wait; rm -rf "$work"' EXIT

as() { SEMIOPEN_HOME="$work/$1" semiopen "${@:2}"; }

# Starts a server, waits until it is ready, and leaves its process id in $server.
serve() {
    local log="$work/$1.log"
    SEMIOPEN_HOME="$work/$1" semiopen "${@:2}" 2>"$log" &
    server=$!
    until grep -qs "Ready on" "$log"; do
        kill -0 "$server" 2>/dev/null || { cat "$log" >&2; exit 1; }
        sleep 0.2
    done
}

echo "== The builder packs the model and licenses a customer"
as builder pack "$model" --layers 1 -o "$work/package"
# Simulated, so that this runs anywhere. A real customer gets --tee sev-snp or --tee tdx.
as builder license issue "$work/package" -o "$work/acme.json" --customer Acme \
    --expires 30d --tokens 1M --broker "http://127.0.0.1:$port" --tee simulated --disclose-weights
as builder keys export "$work/package" -o "$work/export.json"

echo "== The broker takes the package's key and licence"
serve broker broker serve --port "$port"
as broker keys import "$work/export.json"

echo "== The customer, who has only the package and the licence, starts an enclave"
serve customer enclave serve "$work/package" --license "$work/acme.json" \
    --listen 127.0.0.1:0 --connection-file "$work/enclave.json"
as customer run "$work/package" "What is the capital of France?" \
    --enclave "$work/enclave.json" --max-new-tokens 20
as customer enclave status "$work/enclave.json"

echo "== The enclave stops and returns what it did not use"
kill "$server"
wait "$server"
as broker license grants Acme
as broker license usage Acme
