package api

import (
	"fmt"
	"net/http"
	"sync"

	"golang.org/x/time/rate"
)

// MaxOpen is how many requests of one tenant may be under way, streams included.
const MaxOpen = 1024

// admission keeps one tenant's requests, quick or slow, from crowding out another's.
type admission struct {
	mu      sync.Mutex
	tenants map[string]*allowance
}

type allowance struct {
	rate    int
	limiter *rate.Limiter
	open    int
}

func (a *admission) admit(account string, perSecond int) (release func(), _ error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.tenants == nil {
		a.tenants = map[string]*allowance{}
	}
	left := a.tenants[account]
	if left == nil {
		left = &allowance{rate: -1}
		a.tenants[account] = left
	}
	if left.rate != perSecond {
		left.rate, left.limiter = perSecond, rate.NewLimiter(rate.Limit(perSecond), 2*perSecond)
	}
	switch {
	case left.open >= MaxOpen:
		return nil, &Error{http.StatusTooManyRequests, fmt.Sprintf("this key has %d requests under way, which is the limit: close some streams", MaxOpen), true}
	case !left.limiter.Allow():
		return nil, &Error{http.StatusTooManyRequests, fmt.Sprintf("this key is limited to %d requests a second", left.rate), true}
	}
	left.open++
	return func() {
		a.mu.Lock()
		defer a.mu.Unlock()
		left.open--
	}, nil
}
