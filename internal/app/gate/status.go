package gate

import (
	"net/http"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
)

// statusRoutes have an address of their own, since they name every tenant.
func (g *gateway) statusRoutes() http.Handler {
	g.metrics.MustRegister(collectors.NewGoCollector())
	mux := http.NewServeMux()
	if g.service != nil {
		g.metrics.MustRegister(prometheus.CollectorFunc(g.collectUses), prometheus.CollectorFunc(g.collectPools), prometheus.CollectorFunc(g.collectRoom))
		mux.HandleFunc("GET /room", g.showRoom)
	}
	mux.Handle("GET /metrics", promhttp.HandlerFor(g.metrics, promhttp.HandlerOpts{}))
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write([]byte("ok\n")) })
	mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, _ *http.Request) {
		if g.unready.Load() {
			http.Error(w, "stopping", http.StatusServiceUnavailable)
		}
	})
	return mux
}

var (
	sandboxesMetric = prometheus.NewDesc("sbxgate_sandboxes", "A tenant's sandboxes.", []string{"tenant", "state"}, nil)
	memoryMetric    = prometheus.NewDesc("sbxgate_memory_bytes", "The memory of a tenant's running guests.", []string{"tenant"}, nil)
	storedMetric    = prometheus.NewDesc("sbxgate_stored_bytes", "A tenant's templates and paused sandboxes.", []string{"tenant"}, nil)
	idleMetric      = prometheus.NewDesc("sbxgate_pool_idle", "Sandboxes that wait in a pool.", []string{"template"}, nil)
	hitsMetric      = prometheus.NewDesc("sbxgate_pool_hits_total", "Sandboxes that came from a pool.", []string{"template"}, nil)
	missesMetric    = prometheus.NewDesc("sbxgate_pool_misses_total", "Sandboxes for which none waited.", []string{"template"}, nil)
)

func (g *gateway) collectPools(out chan<- prometheus.Metric) {
	if g.pools == nil {
		return
	}
	for _, pool := range g.pools() {
		out <- prometheus.MustNewConstMetric(idleMetric, prometheus.GaugeValue, float64(pool.Idle), pool.Template)
		out <- prometheus.MustNewConstMetric(hitsMetric, prometheus.CounterValue, float64(pool.Hits), pool.Template)
		out <- prometheus.MustNewConstMetric(missesMetric, prometheus.CounterValue, float64(pool.Misses), pool.Template)
	}
}

func (g *gateway) collectUses(out chan<- prometheus.Metric) {
	tenants, _ := g.keys.List() // without them, these series have a gap
	uses := g.service.Uses()
	for _, t := range tenants {
		use := uses[t.ID]
		out <- prometheus.MustNewConstMetric(sandboxesMetric, prometheus.GaugeValue, float64(use.Running), t.Name, "running")
		out <- prometheus.MustNewConstMetric(sandboxesMetric, prometheus.GaugeValue, float64(use.Paused), t.Name, "paused")
		out <- prometheus.MustNewConstMetric(memoryMetric, prometheus.GaugeValue, float64(use.Memory), t.Name)
		out <- prometheus.MustNewConstMetric(storedMetric, prometheus.GaugeValue, float64(use.Stored), t.Name)
	}
}
