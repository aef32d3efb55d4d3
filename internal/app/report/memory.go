package report

import (
	"bytes"
	"encoding/base64"
	"fmt"
	"html/template"
	"image"
	"image/color"
	"image/png"
	"math"
	"slices"

	"github.com/sbxkit/sbxkit/internal/base/units"
	"github.com/sbxkit/sbxkit/snapshotfmt"
)

// mapPixels shows a guest of up to 1 GiB page by page.
const mapPixels = 1 << 18

type pageStyle struct {
	kind    snapshotfmt.PageKind
	meaning string
	colour  color.RGBA
}

// pageStyles has Okabe and Ito's colours, which colour-blind readers can tell apart.
var pageStyles = []pageStyle{
	{snapshotfmt.PageZero, "zero: not stored", color.RGBA{0xe9, 0xec, 0xef, 0xff}},
	{snapshotfmt.PageDisk, "same as disk: stored once", color.RGBA{0x56, 0xb4, 0xe9, 0xff}},
	{snapshotfmt.PageInherited, "inherited from the base", color.RGBA{0x00, 0x9e, 0x73, 0xff}},
	{snapshotfmt.PageNew, "new in this build", color.RGBA{0xf0, 0xb4, 0x29, 0xff}},
	{snapshotfmt.PageHot, "hot: fetched first", color.RGBA{0xc2, 0x41, 0x0c, 0xff}},
}

// memoryMap is a picture of guest memory.
type memoryMap struct {
	Image  template.URL
	Row    string // how much memory a row of pixels shows
	Legend []legendEntry
}

type legendEntry struct{ Colour, Meaning, Size string }

func memoryBytes(runs []snapshotfmt.PageRun) map[snapshotfmt.PageKind]int64 {
	totals := map[snapshotfmt.PageKind]int64{}
	for _, run := range runs {
		totals[run.Kind] += run.Count * snapshotfmt.PageSize
	}
	return totals
}

// newMemoryMap gives each pixel the kind of its first page. A majority would
// hide the hot pages, which are scattered.
func newMemoryMap(runs []snapshotfmt.PageRun) (*memoryMap, error) {
	m, totals := new(memoryMap), memoryBytes(runs)
	var palette color.Palette
	var pages int64
	for _, style := range pageStyles {
		c := style.colour
		palette, pages = append(palette, c), pages+totals[style.kind]/snapshotfmt.PageSize
		m.Legend = append(m.Legend, legendEntry{fmt.Sprintf("#%02x%02x%02x", c.R, c.G, c.B), style.meaning, units.FormatSize(totals[style.kind])})
	}
	if pages == 0 {
		return nil, nil
	}
	perPixel := (pages + mapPixels - 1) / mapPixels
	pixels := int((pages + perPixel - 1) / perPixel)
	width := 1 << int(math.Ceil(math.Log2(2*math.Sqrt(float64(pixels)))))
	picture := image.NewPaletted(image.Rect(0, 0, width, (pixels+width-1)/width), palette)
	var pixel, end int64
	for _, run := range runs {
		index := slices.IndexFunc(pageStyles, func(s pageStyle) bool { return s.kind == run.Kind })
		for end += run.Count; pixel*perPixel < end; pixel++ {
			picture.Pix[pixel] = uint8(index)
		}
	}
	var encoded bytes.Buffer
	err := png.Encode(&encoded, picture)
	m.Image = template.URL("data:image/png;base64," + base64.StdEncoding.EncodeToString(encoded.Bytes()))
	m.Row = units.FormatSize(int64(width) * perPixel * snapshotfmt.PageSize)
	return m, err
}
