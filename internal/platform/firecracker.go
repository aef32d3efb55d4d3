package platform

func (p *Profile) findFirecracker(string) { p.Unusable["firecracker"] = p.NoKVM }
