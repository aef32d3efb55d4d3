package egress

import (
	"fmt"
	"net/netip"
	"testing"
)

func TestNameTableForgetsTheLeastRecentlyAsked(t *testing.T) {
	var table nameTable
	publish := func(name string) netip.Addr { return table.publish(route{name: name}, true)[0] }
	kept, dropped := publish("kept.example"), publish("dropped.example")
	for i := range maxBindings - 1 {
		if i == maxBindings/2 && publish("kept.example") != kept {
			t.Error("a name's stand-in changed")
		}
		publish(fmt.Sprintf("n%d.example", i))
	}
	if len(table.routes) != maxBindings || len(table.routesTo(kept)) != 1 || len(table.routesTo(dropped)) != 0 {
		t.Errorf("%d addresses; kept: %v; dropped: %v", len(table.routes), table.routesTo(kept), table.routesTo(dropped))
	}
}
