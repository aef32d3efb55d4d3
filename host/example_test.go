package host_test

import (
	"context"
	"log"
	"os"
	"time"

	"github.com/sbxkit/sbxkit/host"
)

func Example() {
	ctx := context.Background()
	h, err := host.Open(host.Options{})
	if err != nil {
		log.Fatal(err)
	}
	sandbox, err := h.Start(ctx, "s3://templates/terminal:stable", host.StartOptions{Project: ".", TTL: 10 * time.Minute})
	if err != nil {
		log.Fatal(err)
	}
	defer sandbox.Stop(ctx) //nolint:errcheck // it has no state volume to flush

	exit, err := sandbox.Exec(ctx, host.Command{Argv: []string{"git", "status"}, Workdir: "/project", Stdout: os.Stdout})
	log.Println(exit.Code, err)
}
