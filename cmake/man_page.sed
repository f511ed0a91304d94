# SPDX-License-Identifier: MIT
# Gives docs/cli.md the shape of a man page, still in Markdown.
1c\
# NAME\
\
privbox - box, batch, confine and inspect programs
s/^#(#+ )/\1/
/^# /s/`//g
/^# /s/.*/\U&/
s/\[([^]]*)\]\([^)]*\)/\1/g
# A table of two columns becomes a list of definitions, without its head.
/^\| /{
  :row
  $!N
  /\n\|---/d
  /\n\|[^\n]*$/{$!b row}
  s/\[([^]]*)\]\([^)]*\)/\1/g
  s/\| ([^|]*) \| ([^\n]*) \|/\1\n: \2\n/g
}
$a\
\
# SEE ALSO\
\
The manual, which is installed in share/doc/privbox.
