// Package bench measures each stage beside the tools that it replaces, in one
// run, and prints a table of ratios. `make bench` runs it.
package bench
