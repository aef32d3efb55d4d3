package wire

// Every guest has the same addresses, on a link that only its own network stack
// shares, so a clone has nothing to reconfigure. They are from TEST-NET-1, which
// no real network uses.
var (
	GuestIP = [4]byte{192, 0, 2, 2}
	// GatewayIP is also the guest's DNS server.
	GatewayIP = [4]byte{192, 0, 2, 1}
	// HostIP is what HostName resolves to. It is reached through the gateway.
	HostIP = [4]byte{192, 0, 2, 254}

	GuestMAC   = [6]byte{0x02, 0x73, 0x62, 0x78, 0x00, 0x02}
	GatewayMAC = [6]byte{0x02, 0x73, 0x62, 0x78, 0x00, 0x01}
)

const (
	// HostName stands for the host's loopback.
	HostName = "host.sbx.internal"
	// PrefixLength is that of the link between guest and gateway.
	PrefixLength = 30
	// MTU is large because frames cross no real wire, and each costs a system call.
	MTU = 32000
	// MaxFrame is the largest Ethernet frame. On a network stream each frame
	// follows its length, as two big-endian bytes.
	MaxFrame = MTU + 14
)
