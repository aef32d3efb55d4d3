package control

import (
	"slices"
	"strings"

	"golang.org/x/net/http/httpguts"

	"github.com/sbxkit/sbxkit/internal/app/gate/api"
	"github.com/sbxkit/sbxkit/internal/app/gate/service"
)

type network struct {
	AllowOut    []string          `json:"allowOut,omitempty"`
	DenyOut     []string          `json:"denyOut,omitempty"`
	Rules       map[string][]rule `json:"rules,omitempty"`
	EgressProxy map[string]any    `json:"egressProxy,omitempty"`

	Public          *bool    `json:"allowPublicTraffic,omitempty"`
	ExposeLocalhost *bool    `json:"exposeLocalhostPorts,omitempty"`
	MaskHost        string   `json:"maskRequestHost,omitempty"`
	HTTPSPorts      []uint16 `json:"httpsPorts,omitempty"`
}

type rule struct {
	Transform struct {
		Headers map[string]string `json:"headers"`
	} `json:"transform"`
}

const allAddresses = "0.0.0.0/0"

func (n network) egress(internet bool) (service.Network, error) {
	rules := service.Network{Allow: n.AllowOut, Deny: n.DenyOut, Headers: map[string]map[string]string{}}
	if n.EgressProxy != nil {
		return rules, api.NotServed("a proxy of the caller's for a sandbox's traffic")
	}
	if !internet && !slices.Contains(rules.Deny, allAddresses) {
		rules.Deny = append(rules.Deny, allAddresses)
	}
	for host, list := range n.Rules {
		headers := map[string]string{}
		for _, r := range list {
			for name, value := range r.Transform.Headers {
				if strings.Contains(value, "${e2b.") {
					return rules, api.NotServed("stored secrets and identity tokens in headers")
				}
				headers[name] = value
			}
		}
		rules.Headers[host] = headers
	}
	return rules, nil
}

func (n network) ingress(spec *service.Spec) error {
	spec.PrivatePorts, spec.MaskHost, spec.HTTPSPorts = n.Public != nil && !*n.Public, n.MaskHost, n.HTTPSPorts
	switch {
	case n.ExposeLocalhost != nil && !*n.ExposeLocalhost:
		return api.NotServed("hiding the ports that listen on a guest's loopback")
	case len(n.MaskHost) > 300 || !httpguts.ValidHostHeader(spec.HostFor(1, "")):
		return invalidf("maskRequestHost %.100q is not a host: write it like localhost:${PORT}", n.MaskHost)
	case len(n.HTTPSPorts) > 256:
		return invalidf("httpsPorts may list up to 256 ports")
	}
	return nil
}

// describeNetwork leaves out the headers, whose values are credentials.
func describeNetwork(spec service.Spec) network {
	return network{
		AllowOut: spec.Network.Allow, DenyOut: spec.Network.Deny,
		Public: new(!spec.PrivatePorts), MaskHost: spec.MaskHost, HTTPSPorts: spec.HTTPSPorts,
	}
}

func (s *server) setNetwork(c call) error {
	request := struct {
		network
		Internet bool `json:"allow_internet_access"`
	}{Internet: true}
	if err := c.decode(&request); err != nil {
		return err
	}
	rules, err := request.egress(request.Internet)
	if err != nil {
		return err
	}
	return c.done(s.service.SetNetwork(c.Context(), c.tenant, c.id, rules))
}
