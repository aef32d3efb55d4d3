package agent

import (
	"errors"
	"fmt"
	"os"
	"path"
	"slices"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/sbxkit/sbxkit/internal/guest/agent/proc"
	"github.com/sbxkit/sbxkit/internal/guest/wire"
)

// library holds the modules that load on demand, with the indexes that depmod would write.
const library = private + "/modules"

// splitRootfs returns the devices of the image and of the modules. The kernel
// mounts one device only once, so each becomes a partition.
func splitRootfs(s wire.Setup) (image, modules string, err error) {
	if s.ModulesSize == 0 {
		return s.Rootfs, "", nil
	}
	disk, err := os.Open(s.Rootfs)
	if err != nil {
		return "", "", err
	}
	defer disk.Close()
	for _, part := range []*unix.BlkpgPartition{{Pno: 1, Length: s.ModulesOffset}, {Pno: 2, Start: s.ModulesOffset, Length: s.ModulesSize}} {
		request := unix.BlkpgIoctlArg{Op: unix.BLKPG_ADD_PARTITION, Datalen: int32(unsafe.Sizeof(*part)), Data: (*byte)(unsafe.Pointer(part))}
		if err := ioctl(int(disk.Fd()), unix.BLKPG, unsafe.Pointer(&request)); err != nil {
			return "", "", fmt.Errorf("dividing %s: %w", s.Rootfs, err)
		}
	}
	return s.Rootfs + "1", s.Rootfs + "2", nil
}

// offerModules has the kernel call the agent's program for a module that it
// lacks, and shows the modules to the image's own modprobe.
func offerModules() error {
	nodes, err := os.ReadFile(library + "/modules.devname")
	if errors.Is(err, os.ErrNotExist) {
		return nil
	}
	// Opening one of these loads its driver.
	for line := range strings.Lines(string(nodes)) {
		var module, name string
		var major, minor uint32
		if _, err := fmt.Sscanf(line, "%s %s c%d:%d", &module, &name, &major, &minor); err == nil {
			_ = os.MkdirAll(path.Dir("/dev/"+name), 0o755)
			_ = unix.Mknod("/dev/"+name, unix.S_IFCHR|0o600, int(unix.Mkdev(major, minor))) // it may be there
		}
	}
	var system unix.Utsname
	err = errors.Join(err, unix.Uname(&system), os.WriteFile("/proc/sys/kernel/modprobe", []byte(proc.AgentPath), 0))
	dir := "/lib/modules/" + unix.ByteSliceToString(system.Release[:])
	if own, _ := os.ReadDir(dir); len(own) == 0 {
		_ = mountAt(library, dir, "", unix.MS_BIND, "") // an image may have a file called /lib
	}
	return err
}

// Modprobe loads the modules that answer to a name or an alias.
func Modprobe(request string) error {
	plain := func(name string) string { return strings.ReplaceAll(name, "-", "_") }
	request = plain(request)
	dependencies, err := os.ReadFile(library + "/modules.dep")
	if err != nil {
		return err
	}
	if strings.Contains("\n"+string(dependencies), "\n"+request+".ko:") {
		return loadWithDependencies(request, string(dependencies))
	}
	aliases, _ := os.ReadFile(library + "/modules.alias")
	err = fmt.Errorf("no module is called %s", request)
	for line := range strings.Lines(string(aliases)) {
		pattern, name, _ := strings.Cut(strings.TrimPrefix(strings.TrimSpace(line), "alias "), " ")
		// Of several, some may be for other processors.
		if matches, _ := path.Match(plain(pattern), request); matches && loadWithDependencies(name, string(dependencies)) == nil {
			err = nil
		}
	}
	return err
}

func loadWithDependencies(name, dependencies string) error {
	_, line, _ := strings.Cut("\n"+dependencies, "\n"+name+".ko:")
	line, _, _ = strings.Cut(line, "\n")
	for _, file := range slices.Backward(append([]string{name + ".ko"}, strings.Fields(line)...)) {
		if state, _ := os.ReadFile("/sys/module/" + strings.TrimSuffix(file, ".ko") + "/initstate"); string(state) == "live\n" {
			continue
		}
		if err := loadModule(library + "/" + file); err != nil && !errors.Is(err, unix.EEXIST) {
			return fmt.Errorf("loading %s: %w", file, err)
		}
	}
	return nil
}
