package testserver

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"
)

// A Habit makes a server on loopback differ as a hosted service does.
type Habit func(server http.Handler) http.Handler

// Imitate returns the URL of a proxy that gives the server at upstream some habits.
func Imitate(t testing.TB, upstream string, habits ...Habit) string {
	handler := forwarder(t, upstream)
	for _, habit := range slices.Backward(habits) {
		handler = habit(handler)
	}
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return server.URL
}

// habit makes one of a function, which returns true if it has answered.
func habit(answer func(w http.ResponseWriter, r *http.Request) bool) Habit {
	return func(server http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if !answer(w, r) {
				server.ServeHTTP(w, r)
			}
		})
	}
}

func refuse(w http.ResponseWriter, r *http.Request, status int, code, message string) bool {
	discardBody(r)
	body := fmt.Sprintf("<Error><Code>%s</Code><Message>%s</Message></Error>", code, message)
	if strings.HasPrefix(r.URL.Path, "/v2/") {
		body = fmt.Sprintf(`{"errors":[{"code":%q,"message":%q}]}`, code, message)
	}
	http.Error(w, body, status)
	return true
}

// Denies is a policy without the right to use method on URLs that hold part.
func Denies(method, part string) Habit {
	return habit(func(w http.ResponseWriter, r *http.Request) bool {
		return r.Method == method && strings.Contains(r.URL.RequestURI(), part) && refuse(w, r, http.StatusForbidden, "DENIED", "the policy does not allow it")
	})
}

func isConditionalPut(r *http.Request) bool {
	return r.Method == http.MethodPut && (r.Header.Get("If-Match") != "" || r.Header.Get("If-None-Match") != "")
}

// UnquotedETags is Ceph's and DigitalOcean's: an If-Match in quotes never holds.
func UnquotedETags() Habit {
	return habit(func(w http.ResponseWriter, r *http.Request) bool {
		return strings.HasPrefix(r.Header.Get("If-Match"), `"`) && refuse(w, r, http.StatusPreconditionFailed, "PreconditionFailed", "")
	})
}

// RefusesConditions is Backblaze B2's.
func RefusesConditions() Habit {
	return habit(func(w http.ResponseWriter, r *http.Request) bool {
		return isConditionalPut(r) && refuse(w, r, http.StatusNotImplemented, "NotImplemented", "a header asks for what is not implemented")
	})
}

// IgnoresConditions is Garage's.
func IgnoresConditions() Habit {
	return habit(func(_ http.ResponseWriter, r *http.Request) bool {
		if isConditionalPut(r) {
			for _, name := range []string{"If-Match", "If-None-Match", "Accept-Encoding"} {
				r.Header.Del(name)
			}
			signS3(r)
		}
		return false
	})
}

// ObjectLock refuses an upload that has none of the headers.
func ObjectLock(headers ...string) Habit {
	return habit(func(w http.ResponseWriter, r *http.Request) bool {
		has := slices.ContainsFunc(headers, func(name string) bool { return r.Header.Get(name) != "" })
		return r.Method == http.MethodPut && r.ContentLength > 0 && !has &&
			refuse(w, r, http.StatusBadRequest, "InvalidRequest", "with Object Lock, an upload needs "+strings.Join(headers, " or "))
	})
}

// StrictHeaders is AWS's: each x-amz- header must be signed, and only an upload may ask for encryption.
func StrictHeaders() Habit {
	return habit(func(w http.ResponseWriter, r *http.Request) bool {
		_, signed, _ := strings.Cut(r.Header.Get("Authorization"), "SignedHeaders=")
		signed, _, _ = strings.Cut(signed, ",")
		for name := range r.Header {
			if name = strings.ToLower(name); strings.HasPrefix(name, "x-amz-") && !slices.Contains(strings.Split(signed, ";"), name) {
				return refuse(w, r, http.StatusForbidden, "AccessDenied", name+" is not signed")
			}
		}
		return r.Method != http.MethodPut && r.Header.Get("X-Amz-Server-Side-Encryption") != "" &&
			refuse(w, r, http.StatusBadRequest, "InvalidArgument", "this operation takes no encryption header")
	})
}

// BucketInHost is Alibaba's and Tencent's. Clients reach it as their proxy, so no name is looked up.
func BucketInHost() Habit {
	return habit(func(w http.ResponseWriter, r *http.Request) bool {
		if !strings.HasPrefix(r.Host, Bucket+".") {
			return refuse(w, r, http.StatusForbidden, "SecondLevelDomainForbidden", "name the bucket in the host")
		}
		r.Host, r.URL.Path, r.URL.RawPath = "127.0.0.1", "/"+Bucket+r.URL.Path, ""
		r.Header.Del("Accept-Encoding")
		signS3(r)
		return false
	})
}
