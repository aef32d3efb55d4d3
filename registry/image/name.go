package image

import "fmt"

// CheckName returns the error that Open would give for the form of name. It reads nothing.
func CheckName(name string) error {
	if _, err := parseLocation(name, ""); err != nil {
		return fmt.Errorf("image %s: %w", name, err)
	}
	return nil
}
