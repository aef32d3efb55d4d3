package control

import (
	"errors"
	"math"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/sbxkit/sbxkit/internal/app/gate/service"
	"github.com/sbxkit/sbxkit/sandbox"
)

type metric struct {
	Timestamp  time.Time `json:"timestamp"`
	Unix       int64     `json:"timestampUnix"`
	CPUCount   int       `json:"cpuCount"`
	CPUPercent float64   `json:"cpuUsedPct"`
	MemUsed    int64     `json:"memUsed"`
	MemTotal   int64     `json:"memTotal"`
	MemCache   int64     `json:"memCache"`
	DiskUsed   int64     `json:"diskUsed"`
	DiskTotal  int64     `json:"diskTotal"`
}

func metricOf(s service.Sample) metric {
	return metric{
		s.Time.UTC().Truncate(time.Second), s.Time.Unix(), s.CPUs, s.CPUPercent,
		s.Memory - s.MemoryAvailable, s.Memory, s.MemoryCached, s.DiskUsed, s.Disk,
	}
}

func (s *server) metrics(c call) error {
	start, end := int64(0), int64(math.MaxInt64)
	for name, bound := range map[string]*int64{"start": &start, "end": &end} {
		var err error
		if text := c.URL.Query().Get(name); text == "" {
			continue
		} else if *bound, err = strconv.ParseInt(text, 10, 64); err != nil {
			return invalidf("%s %.100q is not a time in seconds since 1970", name, text)
		}
	}
	samples, err := s.service.Samples(c.Context(), c.tenant, c.id)
	if err != nil {
		return err
	}
	metrics := []metric{}
	for _, sample := range samples {
		if at := sample.Time.Unix(); start <= at && at <= end {
			metrics = append(metrics, metricOf(sample))
		}
	}
	return c.reply(http.StatusOK, metrics)
}

func (s *server) latestMetrics(c call) error {
	ids := strings.Split(strings.Join(c.URL.Query()["sandbox_ids"], ","), ",")
	if len(ids) > maxPage {
		return invalidf("sandbox_ids may list up to %d sandboxes", maxPage)
	}
	latest := map[string]metric{}
	for _, id := range ids {
		samples, err := s.service.Samples(c.Context(), c.tenant, id)
		if err != nil && !errors.Is(err, sandbox.ErrNoSandbox) {
			return err
		}
		if len(samples) > 0 {
			latest[id] = metricOf(samples[len(samples)-1])
		}
	}
	return c.reply(http.StatusOK, map[string]any{"sandboxes": latest})
}
