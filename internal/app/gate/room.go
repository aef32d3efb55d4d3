package gate

import (
	"net/http"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/sbxkit/sbxkit/internal/app/daemon"
	"github.com/sbxkit/sbxkit/internal/app/gate/api"
)

func (g *gateway) showRoom(w http.ResponseWriter, _ *http.Request) {
	room, err := g.Host.Room()
	if err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	_ = api.Reply(w, http.StatusOK, room) // the caller has gone
}

func (g *gateway) collectRoom(out chan<- prometheus.Metric) {
	room, err := g.Host.Room()
	if err != nil {
		return // these series have a gap
	}
	daemon.RoomMetrics(room, func(name, help, resource string, value int64) {
		out <- prometheus.MustNewConstMetric(prometheus.NewDesc("sbxgate_"+name, help, []string{"resource"}, nil), prometheus.GaugeValue, float64(value), resource)
	})
}
