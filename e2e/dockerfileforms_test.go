package e2e

import (
	"crypto/ed25519"
	"encoding/pem"
	"os/exec"
	"strings"
	"testing"

	"golang.org/x/crypto/ssh"

	"github.com/sbxkit/sbxkit/internal/test/fatal"
	"github.com/sbxkit/sbxkit/internal/test/testimage"
)

// askAgent asks an SSH agent to forget its keys, and then how many it has.
const askAgent = `#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>
int main(void) {
	struct sockaddr_un at = {AF_UNIX};
	char answer[9] = {0};
	int fd = socket(AF_UNIX, SOCK_STREAM, 0);
	strcpy(at.sun_path, getenv("SSH_AUTH_SOCK"));
	if (connect(fd, (void *)&at, sizeof at) || write(fd, "\0\0\0\1\23\0\0\0\1\13", 10) != 10) return 1;
	if (recv(fd, answer, 5, MSG_WAITALL) != 5 || recv(fd, answer, 9, MSG_WAITALL) != 9) return 2;
	printf("keys: %d\n", answer[8]);
}`

const serviceDockerfile = `FROM scratch AS seed
COPY --chown=7:8 note /start/
FROM base AS parent
ONBUILD COPY note /heir
FROM parent
USER root
RUN --mount=type=ssh,required --mount=source=ask,target=/ask --mount=type=tmpfs,target=/ro,ro \
    --mount=type=cache,from=seed,source=/start,target=/cache --security=insecure \
    /ask > /seen && echo "$NO_PROXY $no_proxy" >> /seen && echo more >> /cache/note && ! touch /ro/x
RUN --mount=type=cache,from=seed,source=/start,target=/cache stat -c %u:%g /cache/note | cat - /cache/note >> /seen
COPY --chown=7:8 note /data/
VOLUME /data
STOPSIGNAL SIGQUIT
HEALTHCHECK --interval=2s CMD test -e /up
CMD ["sh", "-c", "sleep 1; touch /up; exec sleep 1d"]
`

func TestAServiceDockerfile(t *testing.T) {
	t.Parallel()
	skipInLab(t, "it costs three boots, and does not depend on the VMM")
	_, key, _ := ed25519.GenerateKey(nil)
	block, err := ssh.MarshalPrivateKey(key, "")
	fatal.If(t, err)
	n, dir := newNode(t), writeTree(t, map[string]string{
		"template.yaml": smallDockerfileRecipe + "start: image\nready: image\n", "Dockerfile": serviceDockerfile,
		"note": "note\n", "ask.c": askAgent, "key": string(pem.EncodeToMemory(block)),
	})
	fatal.If(t, exec.Command(testimage.Tool(t, "musl-gcc"), "-static", "-o", dir+"/ask", dir+"/ask.c").Run())
	n.build(dir, "--from", busyboxImage(t), "--ssh", "default="+dir+"/key", "--build-arg", "NO_PROXY=a.test")

	id := n.start("demo").ID
	assertEqual(t, "what the steps saw", n.sh(id, "cat /seen /heir /up"), "keys: 1\na.test a.test\n7:8\nnote\nmore\nnote")
	assertEqual(t, "what they left", n.sh(id, "ls -d /run/buildkit /cache /ro 2>/dev/null || true; env | grep -i -e proxy -e ssh || true"), "")
	assertEqual(t, "the volume", n.sh(id, "echo more >> /data/note; stat -c %u:%g /data /data/note; cat /data/note"), "7:8\n7:8\nnote\nmore")
	assertContains(t, strings.Join(strings.Fields(n.ok("sbxbuild", "inspect", "demo").stdout), " "),
		"Volumes /data", "Stop signal SIGQUIT", "Health check /bin/sh -c test -e /up")
}
