# What users install and depend on, built outside the checkout from the last commit. Only with --full.
((FULL)) || exit 0
checkout=$PWD examples="$CARGO_TARGET_DIR/debug/examples"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

cargo package --locked --no-verify --allow-dirty --package uopc
tar -xzf "$CARGO_TARGET_DIR"/package/uopc-*.crate -C "$work"
cd "$work"
# Other steps are running the programs in the usual folder.
export CARGO_TARGET_DIR="$CARGO_TARGET_DIR/ci/release"
CARGO_PROFILE_DEV_OPT_LEVEL=0 cargo install --locked --path uopc-*/ --root from-package --debug
cargo install --locked --git "file://$checkout" uopc --root from-git
for root in from-package from-git; do
  "$root/bin/uopc" run "$checkout/examples/primes.uop" | grep -F '[4, 25, 168, 1229]'
done

cargo new --quiet user
cd user
cargo add --git "file://$checkout" uopc --no-default-features
awk '/^```/ { inside = $0 == "```rust"; next } inside' "$checkout/README.md" > src/main.rs
cargo run | grep -F '[4.0, 5.0, 10.0, 11.0]'

cp "$checkout/examples/replay_saved.rs" src/main.rs
CARGO_PROFILE_RELEASE_STRIP=true cargo build --release
../from-git/bin/uopc build "$checkout/examples/primes.uop" -o primes.saved
"$CARGO_TARGET_DIR/release/user" primes.saved out primes primes.bin
od -An -td4 primes.bin | grep -E '4 +25 +168 +1229'
bytes=$(stat -c %s "$CARGO_TARGET_DIR/release/user")
echo "a program that only replays takes $bytes bytes"
((bytes < 1500000))

# What transformers gives for these prompts with greedy decoding.
"$examples/gpt2" "Alan Turing theorized that computers would one day become" 8 |
  grep -F "the most powerful machines on the planet."
"$examples/llama" "The capital of France is" --tokens 9 | grep -F "Paris. Paris is the largest city in France"
