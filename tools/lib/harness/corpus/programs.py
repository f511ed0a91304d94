# SPDX-License-Identifier: MIT
"""Debian's programs, each with a few tenths of a second of work, and their seeded input."""

import json
import random
import shlex
from pathlib import Path

from harness.common import HarnessError
from harness.launcher import boxed, check_same, outcome_of

from .samples import Samples, read_samples, sampled

GUILE = """--no-auto-compile -c '(define (fib n) (if (< n 2) n (+ (fib (- n 1))
    (fib (- n 2))))) (display (fib 28)) (display (call/cc (lambda (k) (k (expt 7 300)))))'"""
LUAJIT = """-e 'local t = {} for i = 1, 200000 do t[i] = tostring(i * 7919 % 10007) end
    table.sort(t) print(t[777], pcall(error, "x"))'"""
NODE = """-e 'const d = JSON.parse(require("fs").readFileSync("data.json"));
    d.sort((a, b) => a.size - b.size); setTimeout(() => console.log(JSON.stringify(d)), 1)'"""

# Split as a shell would, and run without one.
PROGRAMS = {
    "bash": r"""bash -c 'declare -A n; for ((i = 0; i < 40000; i++)); do n[k$((i % 97))]+=x; done
        trap "echo trapped" USR1; kill -USR1 $$; echo "$(echo ${#n[k5]})"; exit 3'""",
    "bc": "bc -lq pi.bc",
    "brotli": "brotli -c -q 8 words.txt",
    "bzip2": "bzip2 -c words.txt",
    "clang": "clang -O1 -S -o - code.c",
    "dash": """dash -c 'i=0; while [ $i -lt 150000 ]; do i=$((i + 1)); done; echo $i
        sort words.txt | uniq -c | tail -n 3'""",
    "dc": "dc -e '3 150000 ^ p'",
    "diff": "diff --minimal first.txt second.txt",
    "factor": "factor 1000000000000037000000000000091 18446744073709551617 10000004400000259"
    " 1000000000100000000002379 100000000000034700000000001147",
    "g++": "g++ -O2 -S -o - -x c++ code.c",
    "gawk": 'gawk \'{ for (i = 1; i <= NF; i++) n[toupper($i)]++; gsub(/[aeiou]+/, "<&>") }'
    " NR % 999 == 0; END { print length(n) }' words.txt",
    "git": "git diff --no-index --minimal --word-diff first.txt second.txt",
    "grep": r"grep -cE '(\w\w\w).*\1.*\1' first.txt",
    "guile": f"env GUILE_JIT_THRESHOLD=-1 guile {GUILE}",
    "gzip": "gzip -9 -c words.txt words.txt",
    "jq": "jq -c 'group_by(.tags[0]) | map({n: length, sum: (map(.size) | add)})' data.json",
    "lua": """lua5.4 -e 'local t = {} for i = 1, 150000 do t[i] = tostring(i * 7919 % 10007) end
        table.sort(t) print(t[777], pcall(error, "x"))
        for v in coroutine.wrap(function() coroutine.yield(1) end) do print(v) end'""",
    "luajit": f"luajit -joff {LUAJIT}",
    "m4": "m4 loop.m4",
    "make": "make -rn -f rules.mk",
    "mawk": "mawk '{ for (i = 1; i <= NF; i++) { n[$i]++; s += sin(length($i) * NR) } }"
    " END { print length(n), s }' words.txt words.txt words.txt",
    "node": f"node --jitless --no-expose-wasm {NODE}",
    "objdump": "objdump -d /usr/bin/bash",
    "openssl": "openssl kdf -keylen 32 -kdfopt digest:SHA512 -kdfopt pass:a -kdfopt salt:b"
    " -kdfopt iter:300000 PBKDF2",
    "perl": r"""perl -ne '$n{lc $1}++ while /(\w+)/g;
        END { eval { die "x\n" }; print $@, map "$_ $n{$_}\n", sort keys %n }' words.txt""",
    "php": r"""php -n -r '$w = preg_split("/\s+/", file_get_contents("words.txt")); sort($w);
        echo md5(serialize(array_count_values($w))), "\n";'""",
    "python": """/usr/bin/python3 -c 'import decimal, json, threading
def work(): print(len(json.dumps(json.load(open("data.json")), indent=1)))
thread = threading.Thread(target=work); thread.start(); thread.join()
print(decimal.Decimal(2).sqrt())'""",
    "ruby": """ruby -e 'p File.read("words.txt").split.tally.sort.first(9)
        p Fiber.new { Fiber.yield 1 }.resume, Thread.new { 3**500 }.value'""",
    "sed": r"sed -E 's/(\w+) (\w+)/\2 \1/g' words.txt",
    "sha256sum": "sha256sum" + " words.txt" * 40,
    "sort": "sort --parallel=2 -f -k2 words.txt words.txt words.txt words.txt words.txt",
    "sqlite3": """sqlite3 :memory: 'create table t as select value * 7919 % 10007 as k,
        hex(value) as v from generate_series(1, 200000); create index i on t(k, v);
        select k, count(*), max(v) from t group by k limit 500'""",
    "tcl": "tclsh count.tcl",
    "vim": r"vim -es -u NONE -i NONE -n -c '%s/\<\(\w\)\(\w*\)/\2\1/g' -c sort -c %p -c q!"
    " first.txt",
    "xmllint": "xmllint --xpath 'count(//item[contains(., \"ab\")][@size > //item[1]/@size])'"
    " data.xml",
    "xz": "xz -T2 --block-size=200000 -c words.txt",
    "zsh": "zsh -fc 'typeset -A n; for w in $(<first.txt); do (( n[$w]++ )); done; print $#n'",
    "zstd": "zstd -12 -T2 -c words.txt",
}
# A thread that enters generated code is native until it returns, in what that code calls too. So
# these runs must give the same result, but their share is only shown.
WITH_JIT = {
    "guile-jit": f"guile {GUILE}",
    "java-jit": "java -XX:+UseSerialGC -XX:TieredStopAtLevel=1 Sum.java",
    "luajit-jit": f"luajit {LUAJIT}",
    "node-jit": f"node {NODE}",
}
PROGRAMS |= WITH_JIT
QUICK = "bash gzip lua python sqlite3 xz".split()

SCRIPTS = {
    "pi.bc": "scale = 1000; 4 * a(1)\nquit\n",
    "loop.m4": "define(`down', `ifelse($1, 0, , `eval($1 * $1 % 97) down(decr($1))')')"
    "down(40000)\n",
    "count.tcl": "foreach w [split [read [open words.txt]]] { incr n([string reverse $w]) }\n"
    "puts [lrange [lsort [array names n]] 0 99]\n",
    "Sum.java": "class Sum { public static void main(String[] a) {"
    " System.out.println(java.util.stream.IntStream.range(0, 999).mapToObj(i -> i * i)"
    ".reduce(0, Integer::sum)); } }\n",
}


def write_input(directory: Path) -> None:
    chance = random.Random(1)
    letters = "aaabcdeeefghiiklmnooprsttuvwy"
    words = ["".join(chance.choices(letters, k=chance.randint(2, 9))) for _ in range(5000)]
    lines = [" ".join(chance.choices(words, k=10)) + "\n" for _ in range(30_000)]
    items = [
        {"tags": chance.choices(words, k=3), "size": chance.randrange(10**6)} for _ in range(30_000)
    ]
    elements = (f'<item size="{chance.randrange(999)}">{line}</item>' for line in lines[:8000])
    functions = (
        f"int f{n}(int *p, int n) {{ int s = {n}; for (int i = 0; i < n; i++)"
        f" s += p[i] % {n + 3} ? s >> 3 : p[i / 2] * i; return s; }}\n"
        for n in range(100)
    )
    rules = (
        f"t{n}: $(addprefix t,{n // 2} {n // 3})\n\techo $@ $^\n" for n in range(20_000, 1, -1)
    )
    files = SCRIPTS | {
        "words.txt": "".join(lines),
        "first.txt": "".join(lines[:8000]),
        "second.txt": "".join(chance.sample(lines[:8000], 8000)),
        "data.json": json.dumps(items),
        "data.xml": f"<items>{''.join(elements)}</items>\n",
        "code.c": "".join(functions),
        "rules.mk": "all: "
        + " ".join(f"t{n}" for n in range(20_000))
        + "\nt0 t1:\n"
        + "".join(rules),
    }
    for name, text in files.items():
        (directory / name).write_text(text)


def run_program(name: str, directory: Path) -> Samples:
    """Compares the boxed run with the native one, and returns the boxed run's samples."""
    command = shlex.split(PROGRAMS[name])
    variables = {"LC_ALL": "C.UTF-8", "HOME": str(directory)}
    native = outcome_of(command, directory, variables)
    if not native.output or native.errors:
        raise HarnessError(f"natively it gives status {native.status}: {native.errors[:400]!r}")
    data = directory / f"{name}.perf"
    check_same(native, outcome_of(sampled(boxed(command), data), directory, variables))
    return read_samples(data)
