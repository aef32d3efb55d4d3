package mcp

import (
	"bytes"
	"cmp"
	"context"
	"encoding/base64"
	"fmt"
	"unicode/utf8"

	"github.com/sbxkit/sbxkit/sandbox"
)

const (
	maxRead    = 64 << 10
	maxEntries = 500
	maxDepth   = 8
)

type readInput struct {
	Target
	Path   string `json:"path"`
	Offset int64  `json:"offset,omitempty" jsonschema:"in bytes"`
}

type readOutput struct {
	Content string `json:"content"`
	Base64  bool   `json:"base64,omitempty" jsonschema:"the file is not text, so content is in base64"`
	Note    string `json:"note,omitempty"`
}

func (s *session) read(ctx context.Context, in readInput) (out readOutput, _ error) {
	if in.Offset < 0 {
		return out, invalidf("the offset is negative")
	}
	box, err := s.sandbox(ctx, in.Sandbox)
	if err != nil {
		return out, err
	}
	var content bytes.Buffer
	if err := box.Guest.ReadTo(ctx, in.Path, &content, sandbox.ReadOptions{Offset: in.Offset, Length: maxRead + 1}); err != nil {
		return out, fromGuest(err)
	}
	data := content.Bytes()
	if end := maxRead; len(data) > end {
		for end > maxRead-utf8.UTFMax && !utf8.RuneStart(data[end]) {
			end--
		}
		data, out.Note = data[:end], fmt.Sprintf("the rest was cut: read it with offset %d", in.Offset+int64(end))
	}
	if out.Content = string(data); !utf8.Valid(data) {
		out.Content, out.Base64 = base64.StdEncoding.EncodeToString(data), true
	}
	return out, nil
}

type writeInput struct {
	Target
	Path    string `json:"path"`
	Content string `json:"content"`
	Base64  bool   `json:"base64,omitempty" jsonschema:"content is in base64"`
	Append  bool   `json:"append,omitempty"`
}

type entry struct {
	Path string           `json:"path"`
	Type sandbox.FileType `json:"type"`
	Size int64            `json:"size"`
}

func (s *session) write(ctx context.Context, in writeInput) (_ entry, err error) {
	data := []byte(in.Content)
	if in.Base64 {
		if data, err = base64.StdEncoding.DecodeString(in.Content); err != nil {
			return entry{}, invalidf("the content is not base64: %v", err)
		}
	}
	box, err := s.sandbox(ctx, in.Sandbox)
	if err != nil {
		return entry{}, err
	}
	info, err := box.Guest.WriteFrom(ctx, in.Path, bytes.NewReader(data), sandbox.WriteOptions{Append: in.Append})
	return entry{info.Path, info.Type, info.Size}, fromGuest(err)
}

type listInput struct {
	Target
	Path  string `json:"path,omitempty" jsonschema:"the default is the working directory"`
	Depth int    `json:"depth,omitempty" jsonschema:"how many levels; the default is 1"`
}

type listOutput struct {
	Entries []entry `json:"entries"`
	Note    string  `json:"note,omitempty"`
}

func (s *session) list(ctx context.Context, in listInput) (out listOutput, _ error) {
	if in.Depth < 0 || in.Depth > maxDepth {
		return out, invalidf("the depth is between 1 and %d", maxDepth)
	}
	box, err := s.sandbox(ctx, in.Sandbox)
	if err != nil {
		return out, err
	}
	all, err := box.Guest.List(ctx, cmp.Or(in.Path, "."), cmp.Or(in.Depth, 1), sandbox.Access{})
	if out.Entries = []entry{}; len(all) > maxEntries {
		all, out.Note = all[:maxEntries], fmt.Sprintf("%d more entries were cut: list a directory below", len(all)-maxEntries)
	}
	for _, info := range all {
		out.Entries = append(out.Entries, entry{info.Path, info.Type, info.Size})
	}
	return out, fromGuest(err)
}
